"""Choose a split under which no training row gives a test row away.

Copies of the target's rows always stay with their originals. Subjects, time and neighbours are looked for
unless the user has named them, and each test is strict enough that independent rows nearly always pass it.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from cl_theory._compare.data.clues import MIN_ROWS, Clue, follows_calendar, staged_rows, words
from cl_theory._compare.data.neighbours import alike_in_file, alike_in_time, blocks
from cl_theory._compare.data.splits import Data, Prepared, can_split
from cl_theory._compare.data.subjects import find_clusters, find_subjects
from cl_theory._core.copies import originals
from cl_theory._core.text import count

SPLITS = ("auto", "random")
_FEW_COPIES, _FEW_GAPS = 0.02, 0.1  # As shares of a stage's rows.
_MIN_TIMES = 32  # A number with fewer values, such as the day of a month, goes round and round.
_OFF = 'Pass --split random (split="random" in Python) to draw single rows instead.'


def allow_for_dependence(prepared: Prepared, clues: Sequence[Clue], how: str) -> Prepared:
    """The same study with groups or times for whatever ties its rows together, and notes that say so."""
    if how not in SPLITS:
        raise ValueError(f"Unknown split {how!r}. Choose auto or random.")
    data, plan = prepared.data, _Plan(prepared, how == "auto")
    copies = _find_copies(data, prepared.texts)
    if len(data.y) >= MIN_ROWS and can_split(data):  # If it cannot be split at all, the study says why.
        plan.by_columns(clues)
        if not plan.cautions and plan.data.groups is None and plan.data.times is None:
            plan.by_likeness(clues, copies)
    plan.keep_copies_together(copies)
    return prepared._replace(
        data=plan.data,
        notes=prepared.notes + plan.notes,
        dependence=plan.cautions,
        settings=prepared.settings | plan.columns | {"split": how, "detected": plan.detected},
    )


class _Plan:
    """Collects what was found: `detected` and `notes` where it was acted on, and `cautions` where not."""

    def __init__(self, prepared: Prepared, acts: bool) -> None:
        self.data, self.acts, self.stage = prepared.data, acts, prepared.settings.get("stage") or ""
        self.subjects = self.data.groups
        self.notes, self.cautions, self.detected = list[str](), list[str](), list[str]()
        self.columns = dict[str, str]()

    def by_columns(self, clues: Sequence[Clue]) -> None:
        if self.data.groups is None:
            self._by_subjects(find_subjects(self.data, clues), clues)
        if self.data.times is None:
            for clue in self._times(clues):
                if likeness := alike_in_time(self.data, clue, self.subjects):
                    self._by_time(clue, likeness)
                    break

    def by_likeness(self, clues: Sequence[Clue], copies: np.ndarray) -> None:
        """No column has shown a tie by itself, so the rows must show which belong together."""
        data = self.data
        once = {
            name: rows[np.sort(np.unique(copies[rows], return_index=True)[1])]
            for name, rows in data.stages.items()
        }
        likeness = alike_in_file(data._replace(stages=once), clues, self.subjects)
        for clue in self._times(clues) if likeness else ():
            if all(_runs_one_way(clue.values[rows]) for rows in data.stages.values()):
                self._by_time(clue, likeness)  # Such as the dates of hourly rows.
                return
        has_copies = (copies != np.arange(len(copies))).mean() > _FEW_COPIES  # They would pass for clusters.
        clusters = None if self.subjects is not None or has_copies else find_clusters(data)
        if likeness and not (
            clusters and clusters.are_clear and _recur_beyond_blocks(data, clusters.of_rows)
        ):
            self._adopt(
                "blocks",
                data._replace(groups=blocks(data, _positions(len(data.y), self.subjects))),
                f"Neighbouring rows are alike (correlation {likeness:.2f})",
                "whole blocks of neighbours are held out. If a column gives their time or their subject, "
                "name it with --time or --group (times= or groups= for arrays).",
            )
        elif clusters:
            found = "The rows come in clusters, like repeated measurements of the same subjects"
            remedy = "If you know each row's subject, give it with --group (groups= for arrays)."
            if clusters.are_clear:
                done = f"whole clusters are held out. {remedy}"
                self._adopt("clusters", data._replace(groups=clusters.of_rows), found, done)
            else:
                self._caution(f"{found}, but they overlap too much to be kept apart. {remedy}")

    def keep_copies_together(self, copies: np.ndarray) -> None:
        data = self.data
        # Each row's original is the first of its copies in the target, or under a time the latest.
        target = data.target[::-1] if data.times is None else data.target[np.argsort(data.times[data.target])]
        in_target = np.full(len(copies), -1)
        in_target[copies[target]] = target
        original = np.where(in_target[copies] < 0, np.arange(len(copies)), in_target[copies])
        is_copy = original != np.arange(len(copies))
        if not (number := is_copy[staged_rows(data)].sum()):
            return
        found = (
            f"Found {count(number, 'row')} that {'repeats' if number == 1 else 'repeat'} a row of the target"
        )
        if all(is_copy[rows].mean() <= _FEW_COPIES for rows in data.stages.values()):
            self.data = data._replace(
                stages={name: rows[~is_copy[rows]] for name, rows in data.stages.items()}
            )
            self.notes.append(f"{found}, and left {'it' if number == 1 else 'them'} out.")
            return
        if data.groups is None and data.times is None:
            data = data._replace(groups=np.unique(copies, return_inverse=True)[1])
        groups, times = (None if each is None else each[original] for each in (data.groups, data.times))
        tied = data._replace(groups=groups, times=times, detected=True)
        if not can_split(tied) and can_split(self.data):
            raise ValueError(
                f"{found}. Without the copies of the test rows, a stage has too few rows to train on. Give "
                "each stage rows of its own."
            )
        self.data = tied
        self.detected.append("copies")
        self.notes.append(f"{found}. No copy of a test row is trained on.")

    def _by_subjects(self, found: Sequence[Clue], clues: Sequence[Clue]) -> None:
        known = [clue for clue in found if clue.is_feature]
        told = [*known, *(clue for clue in clues if clue.is_feature and clue.kind == "text")]
        # What a feature already tells, such as a country's code or its region, is nothing new to the model.
        hidden = [c for c in found if not c.is_feature and not any(_fixes(each, c) for each in told)]
        if known:
            self._limit_to(known[0])
        for clue in hidden:
            if self.acts and can_split(grouped := self.data._replace(groups=_numbered(clue))):
                done = "whole groups are held out, and the verdict is about new ones."
                self._adopt("group", grouped, f"Rows with the same {clue.name!r} are alike", done)
                self.columns["group"], self.subjects = clue.name, grouped.groups
                return
        if hidden and not known:
            self._limit_to(hidden[0])

    def _limit_to(self, clue: Clue) -> None:
        self.data, self.subjects = self.data._replace(same_subjects=clue.name), _numbered(clue)
        if can_split(self.data._replace(groups=self.subjects)):
            self.notes.append(
                f"The same values of {clue.name!r} both train and test. To ask about new ones, pass --group "
                f"{shlex.quote(clue.name)}."
            )

    def _times(self, clues: Sequence[Clue]) -> list[Clue]:
        return sorted(filter(self._tells_time, clues), key=lambda clue: clue.kind != "date")

    def _tells_time(self, clue: Clue) -> bool:
        if not clue.may_tell_time:
            return False
        *sources, target = (clue.values[rows] for rows in self.data.stages.values())
        if any(np.isnan(each).mean() > _FEW_GAPS for each in (*sources, target)):
            return False
        if clue.kind == "date" or "year" in words(clue.name):
            return bool(np.nanmin(target) < np.nanmax(target))
        # Under stages that are periods, a number that starts again in each of them is the season.
        again = follows_calendar(self.stage) and np.nanmedian(sources[0]) > np.nanmin(target)
        return (
            not again and len(np.unique(clue.values)) >= _MIN_TIMES and np.nanmin(target) < np.nanmax(target)
        )

    def _by_time(self, clue: Clue, likeness: float) -> None:
        found = f"Rows that are close in {clue.name!r} are alike (correlation {likeness:.2f})"
        gaps = np.isnan(clue.values)
        dated = self.data._replace(
            stages={name: rows[~gaps[rows]] for name, rows in self.data.stages.items()}
        )
        times = np.nan_to_num(clue.values)
        if can_split(timed := dated._replace(times=times)) or dated.groups is not None:
            if acted := self._adopt("time", timed, found, "the target's latest rows are the test."):
                self.columns["time"] = clue.name
        else:  # A source may come after the target, and so have no row from before its test.
            tied = dated._replace(groups=blocks(dated, times))
            acted = self._adopt("blocks", tied, found, "whole blocks of time are held out.")
        if acted and gaps.any():
            self.notes.append(f"Dropped {count(gaps.sum(), 'row')} with no time.")

    def _adopt(self, name: str, data: Data, found: str, done: str) -> bool:
        """Split in this way if that is allowed and possible."""
        if self.acts and can_split(data):
            self.data = data._replace(detected=True)
            self.detected.append(name)
            self.notes.append(f"{found}, so {done} {_OFF}")
            return True
        cause = "but they are too few to be kept apart" if self.acts else "but --split random ignores that"
        self._caution(f"{found}, {cause}. The verdict may not hold for rows that are really new.")
        return False

    def _caution(self, warning: str) -> None:
        self.data = self.data._replace(near_rows=True)
        self.cautions.append(warning)


def _find_copies(data: Data, texts: dict[str, np.ndarray]) -> np.ndarray:
    others = [data.features.codes, *(np.unique(each, return_inverse=True)[1] for each in texts.values())]
    x = np.column_stack([data.features.numbers, *others]) if data.features.levels or texts else None
    return originals(data.features.numbers if x is None else x, data.y)


def _numbered(clue: Clue) -> np.ndarray:
    """Each row's group, from 0. A row without one is a group of its own."""
    return np.unique(clue.values, return_inverse=True, equal_nan=False)[1]


def _runs_one_way(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _positions(rows: int, subjects: np.ndarray | None) -> np.ndarray:
    """Each row's place in the file. Subjects that are meant to train and test count their own rows."""
    if subjects is None:
        return np.arange(rows)
    counts, places = np.bincount(subjects), np.argsort(np.argsort(subjects, kind="stable"))
    return (places - (np.cumsum(counts) - counts)[subjects] + 0.5) / counts[subjects]


def _fixes(one: Clue, other: Clue) -> bool:
    """Whether each value of one column comes with a single value of the other."""
    known = ~np.isnan(one.values + other.values)
    _, first, places = np.unique(one.values[known], return_index=True, return_inverse=True)
    return bool(known.mean() > 0.5 and (other.values[known] == other.values[known][first][places]).all())


def _recur_beyond_blocks(data: Data, clusters: np.ndarray) -> bool:
    """Whether the target's clusters come up again in a source that lies elsewhere in the file."""
    apart = [rows for rows in data.stages.values() if rows[-1] < data.target[0] or rows[0] > data.target[-1]]
    return bool(apart) and bool(np.isin(clusters[data.target], clusters[np.concatenate(apart)]).mean() > 0.8)
