"""The order of a table's stages, when the user has given none."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cl_theory._compare.data.clues import words
from cl_theory._compare.data.columns import Level

if TYPE_CHECKING:
    from cl_theory._tables import Table

# Words whose order is the order of training. Each tuple runs from first to last.
_SCALES = (
    ("very easy", "easy", "medium|moderate|normal", "hard|difficult", "very hard"),
    ("beginner|basic|elementary", "intermediate", "advanced", "expert"),
    ("low", "medium|mid", "high"),
    ("small|short", "medium", "large|long"),
    ("early", "middle|mid", "late"),
    ("first", "second", "third", "fourth", "fifth"),
    ("source|old|before|pre|past", "target|new|after|post|present"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CYCLES = {"month|mnth|mon|mo": 12, "quarter|qtr": 4, "week|wk": 52, "hour|hr": 24}
_MAX_COLUMNS = 100


def natural_order(
    table: "Table",
    columns: Sequence[str],
    rows: np.ndarray,
    codes: np.ndarray,
    levels: list[Level],
    notes: list[str],
) -> list[Level]:
    """`codes` are the rows' places among `levels`. An order that nothing in the table tells is refused."""
    if len(levels) < 2:
        return levels
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    firsts = codes[np.flatnonzero(np.diff(codes, prepend=-1))]
    in_file = [levels[code] for code in firsts] if len(firsts) == len(levels) else None
    ranks = [_ranks(table, name, {level[i] for level in levels}) for i, name in enumerate(columns)]
    if not all(ranks):
        # A file that is sorted by the alphabet, in either direction, says nothing about the order.
        if in_file is None or in_file in (levels, levels[::-1]):
            raise ValueError(
                f"The stages of {':'.join(columns)!r} are text with no order of their own. List them with "
                f"the target last, as in --order {shlex.quote(_shown(levels, ','))}."
            )
        return _noted(in_file, "the file has them", notes)

    # In month:year, the year still counts first.
    keys = sorted(range(len(columns)), key=lambda i: not (_is_year(columns[i]) and any(map(_cycle, columns))))
    chosen = sorted(levels, key=lambda level: [ranks[i][level[i]] for i in keys])
    if len(columns) > 1 or (cycle := _places_in_cycle(columns[0], chosen)) is None:
        return chosen
    turns = [chosen[start:] + chosen[:start] for start in range(len(chosen))]
    if (dated := _by_dates(table, rows, codes, levels, chosen)) in turns:
        return chosen if dated == chosen else _noted(dated, "their dates run", notes)
    if in_file in turns[1:]:
        return _noted(in_file, "the file has them", notes)
    places, length = cycle
    gaps = np.diff(places, prepend=places[-1] - length)
    widest = int(gaps.argmax())
    if widest and (np.delete(gaps, widest) <= 1).all():
        return _noted(turns[widest], "they follow one another", notes)
    if widest and gaps[widest] > length / 2 and in_file != chosen:
        raise ValueError(
            f"The stages of {columns[0]!r} may run {_shown(chosen)} or {_shown(turns[widest])}. Say which "
            "with --order, the target last."
        )
    return chosen


def _ranks(table: "Table", name: str, present: set[str]) -> dict[str, int]:
    """Each value's place in the column's own order. Empty if it has none."""
    if (ranking := table.ranking(name)) is not None:
        return {level: rank for rank, level in enumerate(ranking)}
    ranking = [level for level in table.categories(name).levels if level in present]
    for scale in (*_SCALES, [f"{day}|{day[:3]}" for day in _WEEKDAYS]):
        places = {word: place for place, each in enumerate(scale) for word in each.split("|")}
        found = {level: places.get(words(level), -1) for level in ranking}
        if min(found.values()) >= 0 and len(set(found.values())) == len(found):
            return found
    if len({re.sub(r"\d+", "0", level) for level in ranking}) == 1:  # As in "week 9" and "week 10".
        numbers = {level: re.findall(r"\d+", level) for level in ranking}
        varied = [own for own in zip(*numbers.values(), strict=True) if len(set(own)) > 1]
        years = [own for own in varied if all(len(each) == 4 for each in own)]
        if len(varied) > 1 and len(years) != 1:
            return {}
        if years:  # As in "Q4 2023" and "Q1 2024".
            ranking = sorted(ranking, key=dict(zip(ranking, years[0], strict=True)).__getitem__)
    elif not all(
        re.fullmatch(re.escape(ranking[0][:-1]) + r"(?<![A-Za-z])[A-Za-z]", each) for each in ranking
    ):
        return {}  # Not even "phase A" and "phase B".
    return {level: rank for rank, level in enumerate(ranking)}


def _is_year(name: str) -> bool:
    return words(name) in ("year", "yr")


def _cycle(name: str) -> int | None:
    return next((n for names, n in _CYCLES.items() if set(names.split("|")) & set(words(name).split())), None)


def _places_in_cycle(name: str, chosen: list[Level]) -> tuple[np.ndarray, int] | None:
    """For months, weeks and the like: each stage's place in its cycle, and the cycle's length."""
    from cl_theory._tables.cells import MONTHS

    names = [level.lower().rstrip(".") for (level,) in chosen]
    days = {spelling: place for place, day in enumerate(_WEEKDAYS) for spelling in (day, day[:3])}
    numbers = [re.fullmatch(r"(q|w|week ?|month ?|)(\d\d?)", each) for each in names]
    if all(each in MONTHS for each in names):
        places, length = [MONTHS[each] for each in names], 12
    elif all(each in days for each in names):
        places, length = [days[each] for each in names], 7
    elif len(found := [each for each in numbers if each]) == len(names):
        places = [int(each[2]) for each in found]
        # Whatever the column is called, 11, 12 and 1 are months.
        unnamed = {"q": 4, "w": 52, "m": 12}.get(found[0][1][:1], 12 * ({1, 11, 12} <= set(places)))
        length = _cycle(name) or unnamed
    else:
        return None
    fits = length and places == sorted(places) and places[-1] <= length + (length == 52)
    return (np.array(places), max(length, places[-1])) if fits else None


def _by_dates(
    table: "Table", rows: np.ndarray, codes: np.ndarray, levels: list[Level], chosen: list[Level]
) -> list[Level] | None:
    """The order that a column of dates or years gives, if no two stages overlap in it."""
    for name in table.names[:_MAX_COLUMNS]:
        with contextlib.suppress(ValueError):  # A column that is not used need not be readable.
            if table.kind(name) == "date" or _is_year(name):
                times, (first, last) = table.numbers(name)[rows], np.full((2, len(levels)), np.nan)
                np.fmin.at(first, codes, times)
                np.fmax.at(last, codes, times)
                order = sorted(map(levels.index, chosen), key=lambda code: first[code])
                if (last[order[:-1]] <= first[order[1:]]).all():
                    return [levels[code] for code in order]
    return None


def _noted(levels: list[Level], why: str, notes: list[str]) -> list[Level]:
    notes.append(f"Took the stages as {why}: {_shown(levels)}. For another order, pass --order.")
    return levels


def _shown(levels: list[Level], separator: str = ", ") -> str:
    return separator.join([":".join(level) for level in levels[:12]] + ["…"] * (len(levels) > 12))
