"""Which encoding some bytes are in."""

import codecs
import contextlib
import math

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_START = 4096


def guess_encoding(content: bytes, notes: list[str], remedy: str = "") -> str:
    """`notes` hears of a guess that may be wrong. `remedy` is a further one, for bytes that are no text."""
    if _is_cut_utf8(content):
        raise ValueError("The file is UTF-8, and ends in the middle of a character. Copy all of it again.")
    # With a sample of one byte, validity alone decides. The library's usual guesses misread some tables.
    found = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if found is None or _is_binary(str(found)[:_START]):
        raise ValueError(
            "The file is not text in UTF-8, Windows-1252 or UTF-16 with its mark. Name its encoding with "
            f"--encoding, such as shift_jis or utf-16-le{remedy}."
        )
    note = "The file is not UTF-8, so it was read as Windows-1252. If names look wrong, pass --encoding."
    notes += [note] * (found.encoding == "cp1252")
    return found.encoding


def _is_cut_utf8(content: bytes) -> bool:
    """It would pass for Windows-1252, with every accent misread."""
    with contextlib.suppress(UnicodeError):
        text, used = ("", 0) if content[-1:].isascii() else codecs.utf_8_decode(content, "strict", False)
        return len(text) < used < len(content)
    return False


def _is_binary(start: str) -> bool:
    """Text may have a stray NUL. UTF-16 without its mark has one beside every ASCII character."""
    return start.count("\0") > 1 + len(start) // 100
