"""Means over seeds, with intervals."""

import warnings
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cl_theory._core import checks
from cl_theory._core.intervals import HALVES, half_width, rows_variance
from cl_theory._store.layout import COORDINATES, HALVED, VARIABLES

if TYPE_CHECKING:
    import xarray as xr

_NOT_SCORES = (*(name for name in VARIABLES if name not in (*HALVED, "excess_risk")), "params", "drawn")
_NAMED_RUNS = 5


class _Runs(NamedTuple):
    """A number for each run, and how far it moves on the run's half of the test rows, if it has such rows."""

    values: "xr.DataArray"
    shifts: "xr.DataArray | None" = None

    def less(self, other: "_Runs", baseline: Mapping[str, object]) -> "_Runs":
        shifts = None if self.shifts is None else self.shifts - _selected(other.shifts, baseline)  # type: ignore[arg-type]
        return _Runs(self.values - _selected(other.values, baseline), shifts)


def summarize(data: "xr.DataArray", *, level: float = 0.95) -> "xr.Dataset":
    """The mean over seeds, with Student's t interval.

    Where a task is scored on fixed test rows, the interval allows for the draw of those too. A run that
    diverged or is missing is never skipped: its mean is NaN, and a warning names it. One seed gives no
    interval.

    Args:
        data: One variable of a sweep, such as `ds["error"]`.
        level: The interval's coverage.

    Returns:
        The variables `mean`, `low`, `high` and `sem`, over the other axes of `data`.

    Example:
        >>> import xarray as xr
        >>> summary = cl.summarize(xr.DataArray([1.0, 2.0, 3.0], dims="seed"))
        >>> print(f"{summary['mean']:.2f} ± {summary['high'] - summary['mean']:.2f}")
        2.00 ± 2.48
    """
    return _summary(_runs(data), level)


def paired_difference(
    data: "xr.DataArray", baseline: Mapping[str, object], *, level: float = 0.95
) -> "xr.Dataset":
    """`summarize` of each arm less a baseline arm, seed by seed.

    Arms share their draws, so this interval is usually narrower than either arm's own. It warns if
    they made unequal numbers of updates.

    Args:
        data: One variable of a sweep.
        baseline: Labels that select the baseline, such as `{"arm": "target only"}`.
        level: The interval's coverage.

    Returns:
        The `mean`, `low`, `high` and `sem` of the differences. They are zero for the baseline itself.

    Example:
        >>> import xarray as xr
        >>> errors = xr.DataArray([[3.0, 6.0], [2.0, 4.0]], {"arm": ["alone", "ours"]}, ("arm", "seed"))
        >>> print(cl.paired_difference(errors, {"arm": "alone"})["mean"].values)
        [ 0.  -1.5]
    """
    runs = _runs(data)
    differences = runs.less(runs, baseline)
    if "updates" in data.coords and "updates" not in data.dims:
        _warn_if_unequal(data["updates"], baseline)
    return _summary(differences, level)


def updates_to_reach(
    curve: "xr.DataArray", error: float, baseline: Mapping[str, object] | None = None, *, level: float = 0.95
) -> "xr.Dataset":
    """How soon each run's error first falls to a given one, since a curriculum may help by being sooner.

    A run that never gets there counts with the updates of the longest curve, so where `reached` is below 1
    the mean is too low. A run that ended early, crashed or diverged might have got there at any time after
    its last score, and the interval spans both cases.

    Args:
        curve: The `curve` of a sweep with `every=`. Unless a `task` has been selected, the last is meant.
        error: The error to reach.
        baseline: Labels that select an arm, as in `cl.paired_difference`.
        level: The interval's coverage.

    Returns:
        `summarize` of the updates, or with a baseline of their paired differences; `reached`, the share of
        the seeds that got there; and `first`, each seed's updates, or NaN.

    Example:
        >>> import xarray as xr
        >>> curve = xr.DataArray([[0.3, 0.1], [0.2, 0.1]], {"step": [100, 200]}, ("seed", "step"))
        >>> print(cl.updates_to_reach(curve, 0.2)["first"].values)
        [200. 100.]
    """
    _check_variable(curve)
    if "step" not in curve.dims:
        raise ValueError("Expected learning curves. Pass ds['curve'] of a sweep that was given every=.")
    curve = curve.isel(task=-1, drop=True) if "task" in curve.dims else curve
    shifts, values = _shifts(curve), curve.reset_coords(drop=True).astype(float)
    steps, error = values["step"], checks.finite("error", checks.scalar("error", error))
    first = steps.where(values <= error).min("step").rename("updates")
    latest = first.fillna(steps.max())
    # The scores of a run that diverged are no evidence that it was still on its way.
    scored = np.isfinite(values) & ~curve.coords.get("diverged", np.False_)
    earliest = first.fillna(steps.where(scored).max("step").fillna(0)).reset_coords(drop=True)
    _name_runs(earliest < latest, "ended early, crashed or diverged before reaching that error")
    if shifts is not None:
        shifts = steps.where(values + shifts <= error).min("step").fillna(steps.max()) - latest
    late, early = _Runs(latest, shifts), _Runs(earliest, shifts)
    if baseline is None:
        summary, low, high = (_summary(each, level) for each in (late, early, late))
    else:
        summary, low, high = (
            _summary(one.less(other, baseline), level)
            for one, other in ((late, late), (early, late), (late, early))
        )
    ends = {"low": np.minimum(low["low"], summary["low"]), "high": np.maximum(high["high"], summary["high"])}
    return summary.assign(ends).assign(reached=first.notnull().mean("seed"), first=first)


def _runs(data: "xr.DataArray") -> _Runs:
    _check_variable(data)
    values, diverged = data.drop_vars(COORDINATES, errors="ignore").astype(float), data.coords.get("diverged")
    if data.name in _NOT_SCORES:
        return _Runs(values)
    # Where all the seeds are NaN there is no such score, as after the end of a shorter curve.
    missing = ~(abs(values) < np.inf) & ~values.isnull().all("seed")
    _name_runs(
        missing.any([dim for dim in ("stage", "step", "task") if dim in missing.dims]), "have no finite score"
    )
    if diverged is not None:
        diverged = diverged.reset_coords(drop=True)
        _name_runs(diverged, "diverged")
        # A curve shows its own divergence, and its points before that are sound.
        values = values if "step" in values.dims else values.where(~diverged)
    return _Runs(values, _shifts(data))


def _shifts(data: "xr.DataArray") -> "xr.DataArray | None":
    """The data may have been renamed, or put in other units, since the sweep."""
    if "fixed_test_rows" not in data.coords or data.name == "excess_risk":
        return None
    for name in sorted(HALVED, key=lambda name: name != data.name):
        if f"{name}_all" in data.coords and f"{name}_half" in data.coords:
            whole, half = (data[f"{name}_{part}"].variable.set_dims(data.sizes) for part in ("all", "half"))
            if (slope := _slope(whole.values, data.values)) is not None:
                return data.reset_coords(drop=True).copy(data=slope * (half - whole).values.astype(float))
    raise ValueError(
        "These scores are from fixed test rows, but have been combined or transformed so that the noise of "
        "those rows is unknown. Summarise the sweep's own variable, and use cl.paired_difference for a "
        "difference. For an interval over the seeds alone, first call .drop_vars('fixed_test_rows')."
    )


def _slope(x: np.ndarray, y: np.ndarray) -> float | None:
    """If y is a straight line in x, to rounding."""
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known].astype(float), y[known].astype(float)

    def fits(line: np.ndarray) -> bool:
        return np.allclose(y, line, 0, 1e-5 * np.abs(y).max(initial=0))

    # The usual units come first, since they can be told even where all the runs have one score.
    for slope, offset in ((1, 0), (100, 0), (-1, 1), (-100, 100)):
        if fits(slope * x + offset):
            return slope
    if np.ptp(x) < 1e-4 * np.abs(x).max() or not x.any():
        return None
    fitted = np.polyfit(x - x.mean(), y, 1)[0]
    return float(fitted) if fits(y.mean() + fitted * (x - x.mean())) else None


def _summary(runs: _Runs, level: float) -> "xr.Dataset":
    import xarray as xr

    checks.coverage(level)
    values, count = runs.values, runs.values.sizes["seed"]
    mean = values.mean("seed", skipna=False)
    by_seeds = values.var("seed", ddof=1, skipna=False).values / count if count > 1 else mean.values * np.nan
    by_rows, halves = np.zeros(()), 1
    if runs.shifts is not None:
        members = np.asarray(values["seed"])[:, None] % HALVES == np.arange(HALVES)
        sums = runs.shifts.transpose(*mean.dims, "seed").values @ members
        by_rows, halves = rows_variance(sums, members.sum(axis=0))
    half, sem = half_width(by_seeds, max(count, 2), by_rows, halves, level), np.sqrt(by_seeds + by_rows)
    variables = {"mean": mean, "low": mean - half, "high": mean + half, "sem": mean.copy(data=sem)}
    return xr.Dataset(variables, attrs={"of": str(values.name or ""), "level": level, "seeds": count})


def _selected(data: "xr.DataArray", baseline: Mapping[str, object]) -> "xr.DataArray":
    try:
        return data.sel(baseline, drop=True).reset_coords(drop=True)
    except KeyError:
        axes = {dim: data[dim].values.tolist() for dim in data.dims if dim != "seed"}
        raise ValueError(f"No arm has the labels {baseline}. Choose from {axes}.") from None


def _name_runs(flagged: "xr.DataArray", what: str) -> None:
    def label(dim: Hashable, index: int) -> str:
        return f"{dim}={flagged[dim].values.tolist()[index]!r}"

    if len(places := np.argwhere(flagged.values)):
        names = [", ".join(map(label, flagged.dims, place)) for place in places[:_NAMED_RUNS]]
        more = f"; and {len(places) - _NAMED_RUNS:,} more" if len(places) > _NAMED_RUNS else ""
        warnings.warn(f"These runs {what}: {'; '.join(names)}{more}.", stacklevel=4)


def _warn_if_unequal(updates: "xr.DataArray", baseline: Mapping[str, object]) -> None:
    theirs = updates.sel({name: label for name, label in baseline.items() if name in updates.dims}, drop=True)
    if (updates.variable != theirs.variable).any():
        warnings.warn(
            f"These arms made unequal numbers of updates, from {int(updates.min()):,} to "
            f"{int(updates.max()):,}, which may be all that sets them apart. The controls of a "
            "Curriculum make equal numbers unless they are given equal_steps=False.",
            stacklevel=3,
        )


def _check_variable(data: object) -> None:
    import xarray as xr

    if not isinstance(data, xr.DataArray) or "seed" not in data.dims:
        raise ValueError("Expected one variable of a sweep with its seed axis. Pass, say, ds['error'].")
