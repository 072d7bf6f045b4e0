"""What the text of a cell can mean. A cell such as 1,234 or 01/02/2024 gets both of its readings."""

import decimal
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ABSENT = "na n/a n.a. #n/a #na <na> nan -nan null (null) ? #div/0! #value! #ref! #name? #num! #null!"
MISSING = pa.array(["", "NaN", "NaT", "Null", "N/a", "\\N", *_ABSENT.split(), *_ABSENT.upper().split()])
# These stand for a missing value among numbers or dates, and for themselves among words.
_FILLER = r"(?i)^(?:[-–—.]+|none|nil|missing)$"
SPACES = "\0\t\n\v\f\r \x1a\x85\xa0\u1680\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
SPACES += "".join(map(chr, range(0x2000, 0x200B)))

MARKS = (".", ",")
ORDERS = ("dmy", "mdy")
CURRENCY = "[$€£¥₹]"
EXACT_INTEGERS = 2**53
_MONTHS = "january february march april may june july august september october november december"
MONTHS = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, None)} | {"sept": 9}

_YEAR, _DAY, _NAME = r"(?P<y>\d{4}|\d\d)", r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<m>[a-z]{3,9})\.?"
_TIME = (
    r"(?:(?:t|,? +)(?P<h>\d\d?):(?P<min>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zh>\d\d):?(?P<zm>\d\d)?)?)?"
)
# Each form, and whether its day and month may be the other way round. A form with no day is a month.
_DATES = (
    (r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)" + _TIME, False),
    (r"(?P<d>\d\d?)[-/](?P<m>\d\d?)[-/]" + _YEAR + _TIME, True),
    (r"(?P<d>\d\d?)\. ?(?P<m>\d\d?)\. ?(?P<y>\d{4})" + _TIME, True),
    (r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)" + _TIME, True),
    (rf"{_DAY}[- /]?{_NAME},?[- /]?{_YEAR}{_TIME}", False),
    (rf"(?:[a-z]+day, )?{_NAME}[- ]{_DAY},?[- ]{_YEAR}{_TIME}", False),
    (r"(?P<y>(?:19|20)\d\d)(?:-|/)(?P<m>\d\d|[a-z]{3,9})", False),
    (r"(?P<m>\d\d?|[a-z]{3,9})(?:-|/|\.? )(?P<y>(?:19|20)\d\d)", False),
)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def trim(text: pa.Array) -> pa.Array:
    return pc.utf8_trim(text, SPACES)


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip(SPACES)).replace("\xa0", " ").replace("\u202f", " ")


def spell_number(text: str) -> str:
    """One spelling for each number. Long codes keep the digits that a float would round away."""
    value = float(text)
    if abs(value) < EXACT_INTEGERS:
        return str(int(value)) if value.is_integer() else repr(value)
    return f"{decimal.Decimal(text).to_integral_value():f}"


class Cells:
    """The readings of some strings.

    `numbers` has a row for each of `MARKS` and `dates` one for each of `ORDERS`, NaN where a cell cannot be
    read in that way.
    """

    def __init__(self, text: pa.Array) -> None:
        text = edit(trim(text.fill_null("")), r"[^\x00-\x7f]", tidy)
        self.text = text
        self.missing = np.asarray(pc.is_in(text, MISSING))
        self.filler = matches(text, _FILLER)

        text = edit(text, "[０-９]", lambda cell: unicodedata.normalize("NFKC", cell))
        text = pc.ascii_lower(text)
        bare, percent = _bare(text)
        self.digits = [_digits(bare, mark) for mark in MARKS]
        self.numbers = np.stack([np.asarray(digits.cast(pa.float64())) for digits in self.digits])
        if percent.any():  # Rounded, so that 1.1% is the same float as 0.011.
            self.numbers[:, percent] = np.round(self.numbers[:, percent] / 100, 14)
        self.percent = percent
        self.is_number = ~np.isnan(self.numbers).all(axis=0)

        self.dates = np.full((2, len(text)), np.datetime64("NaT", "us"))
        self.is_month = np.zeros(len(text), bool)
        left = np.flatnonzero(~self.is_number & matches(text, r"\d\d"))
        for pattern, swaps in _DATES:
            if not left.size:
                break
            parts = pc.extract_regex(text.take(left), f"^{pattern}$")
            found = np.asarray(parts.is_valid())
            if found.any():
                self.dates[:, left[found]] = _dates(parts.drop_null(), swaps)
                self.is_month[left[found]] = "<d>" not in pattern
            left = left[~found]
        self.is_date = ~np.isnat(self.dates).all(axis=0)
        self.is_word = ~(self.missing | self.filler | self.is_number | self.is_date)

    def marks(self) -> set[str]:
        """The decimal marks that some cell needs. An exponent is a program's spelling, and shows nothing."""
        return _needed(np.isnan(self.numbers) | matches(self.text, "[eE]"), MARKS)

    def orders(self) -> set[str]:
        """The orders of day and month that some cell needs."""
        return _needed(np.isnat(self.dates), ORDERS)


def _needed(fails: np.ndarray, choices: tuple[str, str]) -> set[str]:
    return {choice for i, choice in enumerate(choices) if (~fails[i] & fails[1 - i]).any()}


def edit(text: pa.Array, pattern: str, change: Callable[[str], str]) -> pa.Array:
    """Apply a Python function to just the cells that need it."""
    mask = matches(text, pattern)
    if not mask.any():
        return text
    changed = pa.array([change(cell) for cell in text.filter(mask).to_pylist()], text.type)
    return pc.replace_with_mask(text, pa.array(mask), changed)


def _bare(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Numbers without what a spreadsheet's formats put around them, and which were percentages."""
    if not matches(text, f"[−(%]|{CURRENCY}").any():
        return text, np.zeros(len(text), bool)
    percent = matches(text, "%$")
    for pattern, replacement in (
        ("−", "-"),
        (rf"^([-+(]?){CURRENCY} ?| ?(?:{CURRENCY}|%)$", r"\1"),
        (r"^\(([\d.,' ]+)\)$", r"-\1"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text, percent


def _digits(text: pa.Array, mark: str) -> pa.Array:
    """Each cell as Python would write it if `mark` is the decimal mark, and null if it is then no number."""
    other = "," if mark == "." else "."
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{gap}]\d{{3}})+" for gap in (other, " ", "'’"))
    if mark == ".":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores.
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    valid = pc.match_substring_regex(text, rf"^[-+]?(?:{plain}|(?:{grouped})(?:[{mark}]\d*)?|inf|infinity)$")
    text = pc.if_else(valid, text, None)
    for gap in (other, " ", "'", "’"):
        text = pc.replace_substring(text, gap, "")
    return pc.replace_substring(text, mark, ".")


def _dates(parts: pa.StructArray, swaps: bool) -> np.ndarray:
    fields = {field.name: parts.field(field.name) for field in parts.type}

    def number(name: str, default: int = 0) -> np.ndarray:
        if name not in fields:
            return np.full(len(parts), float(default))
        return np.asarray(pc.if_else(pc.equal(fields[name], ""), "0", fields[name]).cast(pa.float64()))

    def equals(name: str, value: str) -> np.ndarray | np.bool_:
        return np.asarray(pc.equal(fields[name], value)) if name in fields else np.False_

    names = fields["m"].dictionary_encode()
    month = np.array([int(m) if m.isdigit() else MONTHS.get(m, 0) for m in names.dictionary.to_pylist()])
    month, day, year = month[np.asarray(names.indices)], number("d", 1).astype(int), number("y").astype(int)
    year += np.where(np.asarray(pc.utf8_length(fields["y"])) == 2, np.where(year < 69, 2000, 1900), 0)
    hour = number("h")
    hour = np.where(equals("half", "am") | equals("half", "pm"), hour % 12 + 12 * equals("half", "pm"), hour)
    zone = np.where(equals("sign", "-"), -1, 1) * (60 * number("zh") + number("zm"))
    time = np.rint(1e6 * (3600 * hour + 60 * (number("min") - zone) + number("s"))).astype("m8[us]")

    def compose(day: np.ndarray, month: np.ndarray) -> np.ndarray:
        first = (12 * (year - 1970) + month - 1).astype("M8[M]")
        date = first.astype("M8[D]") + (day - 1).astype("m8[D]")
        valid = (month >= 1) & (month <= 12) & (date.astype("M8[M]") == first) & (hour <= 24)
        return np.where(valid, date + time, np.datetime64("NaT", "us"))

    return np.stack([compose(day, month), compose(month, day) if swaps else compose(day, month)])
