"""What a command says on standard error."""

import contextlib
from collections.abc import Iterator

import typer
from rich.console import Console

from cl_theory._core.text import printable


def say(text: str, style: str | None = None) -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(printable(text), style=style)


def remark(notes: list[str], warnings: list[str]) -> None:
    for note in notes:
        say(f"Note: {note}")
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends in a message, not in a traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has seen enough, as `head` does. Typer ends quietly.
    except (ValueError, OSError) as error:
        say("Error: " + " ".join([str(error), *getattr(error, "__notes__", [])]), "red")
        raise typer.Exit(1) from None
    except RuntimeError as error:
        from cl_theory._runtime.sharding import is_out_of_memory  # It loads JAX.

        if not is_out_of_memory(error):
            raise
        say(
            f"Error: The memory ran out ({str(error).splitlines()[0]}). Use smaller batches or a smaller "
            "model.",
            "red",
        )
        raise typer.Exit(1) from None
    except MemoryError as error:
        say(f"Error: The memory ran out. {str(error) or 'Use fewer rows or features.'}", "red")
        raise typer.Exit(1) from None
