"""Small helpers for messages."""

import difflib
import re
from collections.abc import Iterable
from typing import SupportsInt


def count(number: SupportsInt, noun: str) -> str:
    return f"{int(number):,} {noun}{'' if int(number) == 1 else 's'}"


def printable(text: str) -> str:
    """A table's own text must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def did_you_mean(wrong: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(wrong), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listed(values: object) -> list[str]:
    """None, one value or several, as text."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return [str(value) for value in values]
    return [] if values is None else [str(values)]
