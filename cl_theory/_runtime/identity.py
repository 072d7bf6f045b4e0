"""Whether a folder holds the same experiment. Every kind of store asks here.

Settings and data must be equal. Code is judged by what it does: a program that the folder knows passes, and
any other must give the folder's numbers again, up to rounding.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._runtime.versions import versions

_AMPLIFIED = 10


class Rounding(NamedTuple):
    """How far two runs of one experiment may differ.

    Attributes:
        share: Of any value.
        perturbation: The share by which to move the first weights, to see how training amplifies rounding.
        max_share: The greatest share of a value that amplified rounding may explain.
        error_rate: The change in an error rate, which moves in steps.
    """

    share: float
    perturbation: float
    max_share: float
    error_rate: float

    def explains(
        self, old: np.ndarray, new: np.ndarray, moved: float | np.ndarray = 0, more: float | np.ndarray = 0
    ) -> np.ndarray:
        """`moved` is what the perturbation did to these values, and `more` any further allowance."""
        with np.errstate(invalid="ignore"):
            size = np.abs(old) + 0.01
            allowed = self.share * size + np.minimum(_AMPLIFIED * moved, self.max_share * size) + more
            return (np.abs(new - old) <= allowed) | ~(np.isfinite(old) | np.isfinite(new))


SAME_SETUP = Rounding(1e-5, 3e-7, 3e-3, 1e-3)
_ON_CPUS = Rounding(1e-4, 1e-5, np.inf, 0.02)
_ELSEWHERE = Rounding(2e-2, 2e-2, np.inf, 0.02)  # An accelerator's products keep three digits.


class Held(NamedTuple):
    """What a folder knows of its experiment: settings or their digests, programs, and library versions."""

    settings: Mapping[str, object]
    programs: Collection[str | None]
    versions: Sequence[Mapping[str, str]]


class Difference(NamedTuple):
    """The names of the settings that differ, or else how the code's results do."""

    settings: Sequence[str] = ()
    results: str = ""


def difference(
    held: Held,
    settings: Mapping[str, object],
    programs: str | None,
    replay: Callable[[Rounding], str | None],
    unreadable: Collection[str] = (),
) -> Difference | None:
    """`replay` computes some of the folder's numbers again, and tells of any that has moved.

    An older format gave the `unreadable` settings other digests, so only results can tell about those. The
    digest of the data covers every setting, so it is named only as the one difference.
    """
    changed = [
        name for name in {**settings, **held.settings} if held.settings.get(name) != settings.get(name)
    ]
    if named := [name for name in changed if name not in (*unreadable, "data")]:
        return Difference(named)
    if changed == ["data"]:
        return Difference(changed)
    if not changed and programs is not None and programs in held.programs:
        return None
    moved = replay(_rounding_since(held.versions))
    return Difference(results=moved) if moved else None


def _rounding_since(earlier: Sequence[Mapping[str, str]]) -> Rounding:
    now = versions()
    if any(each.get("device") != "cpu" for each in (now, *earlier)):
        return _ELSEWHERE
    return SAME_SETUP if earlier and all(each == now for each in earlier) else _ON_CPUS
