"""A progress bar that appears only once work has lasted a while."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_QUIET_SECONDS = 2.0
_LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Give a function to call with each amount of work done. It may be called from any thread.

    The bar goes to standard error. `show=None` draws it after two seconds, in a terminal or a notebook.
    Elsewhere, as in a cluster's log, `show=True` prints a line now and then.
    """
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    if show is False or not live:
        yield _log_lines(console, label, total) if show else lambda amount: None
        return

    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns, console=console, transient=show is None, redirect_stdout=False, speed_estimate_period=3600
    )
    task, appears = bar.add_task(label, total=total), time.monotonic() + (0 if show else _QUIET_SECONDS)

    def advance(amount: float) -> None:
        bar.advance(task, amount)
        if not bar.live.is_started and time.monotonic() >= appears:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def _log_lines(console: Console, label: str, total: int) -> Callable[[float], None]:
    lock, done, printed = threading.Lock(), 0.0, time.monotonic()
    first: tuple[float, float] | None = None  # The pace is taken from here on, once compiling is over.

    def advance(amount: float) -> None:
        nonlocal done, printed, first
        with lock:
            done, now = done + amount, time.monotonic()
            if not amount:
                return
            if first is None:
                first, printed = (now, done), now
            if (ended := abs(done - total) < 1e-3) or now - printed >= _LINE_SECONDS:
                seconds = 0 if ended else (now - first[0]) * max(total - done, 0) / (done - first[1])
                left = datetime.timedelta(seconds=round(seconds))
                console.print(
                    f"{label} {done / max(total, done):.0%}, {left} left", markup=False, highlight=False
                )
                printed = now

    return advance
