"""A progress bar that appears only once work has lasted a while."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each amount of work done. It may be called from any thread.

    The bar goes to standard error. `show=None` draws it after two seconds, in a terminal or a notebook.
    """
    console = Console(stderr=True)
    if show is False or (show is None and not (console.is_terminal or console.is_jupyter)):
        yield lambda amount: None
        return

    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=show is None, redirect_stdout=False)
    task, appears = bar.add_task(label, total=total), time.monotonic() + (0 if show else _QUIET_SECONDS)

    def advance(amount: int) -> None:
        bar.advance(task, amount)
        if not bar.live.is_started and time.monotonic() >= appears:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
