"""A progress bar that appears only once work has lasted a while."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_QUIET_SECONDS = 2.0
_FIRST_LINE_SECONDS, _LINE_SECONDS, _LONG_SECONDS = 10.0, 30.0, 120.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Give a function to call with each amount of work done. It may be called from any thread.

    The bar goes to standard error. `show=None` draws it after two seconds, in a terminal or a notebook.
    Elsewhere, as in a cluster's log, `show=True` prints a line now and then, and so does `show=None` once
    more than two minutes seem to be left.
    """
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    if show is False or not live:
        yield (lambda amount: None) if show is False else _log_lines(console, label, total, bool(show))
        return

    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns, console=console, transient=show is None, redirect_stdout=False, speed_estimate_period=3600
    )
    task, appearing = (
        bar.add_task(label, total=total),
        threading.Timer(0 if show else _QUIET_SECONDS, bar.start),
    )
    bar.advance(task, 0)  # The pace is then known from the first piece of work on.
    appearing.start()
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        appearing.cancel()
        appearing.join()
        if show or bar.live.is_started:
            bar.start()
            bar.stop()


def _log_lines(console: Console, label: str, total: int, always: bool) -> Callable[[float], None]:
    lock, done, start = threading.Lock(), 0.0, time.monotonic()
    due = start + _FIRST_LINE_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due, always
        with lock:
            done, now = done + amount, time.monotonic()
            if not amount or not done or not ((ended := abs(done - total) < 1e-3) or now >= due):
                return
            seconds = 0 if ended else (now - start) * max(total - done, 0) / done
            # Compiling makes a first estimate too long, so a line that nobody asked for waits a little.
            if always := always or (seconds > _LONG_SECONDS and now - start > 2 * _FIRST_LINE_SECONDS):
                left = datetime.timedelta(seconds=round(seconds))
                # Tuning that widens a range makes more runs than were planned.
                news = (
                    f"{done / total:.0%}, about {left} left"
                    if ended or done < total
                    else "takes longer than planned"
                )
                console.print(f"{label} {news}", markup=False, highlight=False)
                due = now + _LINE_SECONDS

    return advance
