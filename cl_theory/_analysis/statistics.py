"""Means over seeds, with intervals."""

import warnings
from typing import TYPE_CHECKING, Any

from cl_theory._core import checks

if TYPE_CHECKING:
    import xarray as xr


def summarize(data: "xr.DataArray", *, level: float = 0.95) -> "xr.Dataset":
    """The mean over seeds, with Student's t interval: mean ± t · s/√seeds.

    A NaN is never skipped, so a failed run shows. One seed gives no interval. For a `Dataset` task the
    interval covers the draw of training rows, not that of the held-out rows, which all seeds share.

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
    import xarray as xr
    from scipy.special import stdtrit

    _check_variable(data)
    checks.coverage(level)
    data, count = data.astype(float), data.sizes["seed"]
    mean = data.mean("seed", skipna=False)
    sem = data.std("seed", ddof=1, skipna=False) / count**0.5 if count > 1 else mean * float("nan")
    half = stdtrit(count - 1, (1 + level) / 2) * sem
    variables = {"mean": mean, "low": mean - half, "high": mean + half, "sem": sem}
    return xr.Dataset(variables, attrs={"of": str(data.name or ""), "level": level, "seeds": count})


def paired_difference(data: "xr.DataArray", baseline: dict[str, Any], *, level: float = 0.95) -> "xr.Dataset":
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
    _check_variable(data)
    try:
        reference = data.sel(baseline, drop=True)
    except KeyError:
        axes = {dim: data[dim].values.tolist() for dim in data.dims if dim != "seed"}
        raise ValueError(f"No arm has the labels {baseline}. Choose from {axes}.") from None
    if "updates" in data.coords and "updates" not in data.dims:
        _warn_if_unequal(data["updates"], baseline)
    return summarize(data.astype(float) - reference.reset_coords(drop=True), level=level)


def updates_to_reach(
    curve: "xr.DataArray", error: float, baseline: dict[str, Any] | None = None, *, level: float = 0.95
) -> "xr.Dataset":
    """How soon each run's error first falls to a given one, since a curriculum may help by being sooner.

    A run that never gets there counts with all its updates, so where `reached` is below 1 the mean is too
    low.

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
    curve = (curve.isel(task=-1) if "task" in curve.dims else curve).reset_coords(drop=True)
    steps, error = curve["step"], checks.finite("error", checks.scalar("error", error))
    first = steps.where(curve <= error).min("step").rename("updates")
    counted = first.fillna(steps.where(curve.notnull()).max("step"))
    summary = (
        summarize(counted, level=level)
        if baseline is None
        else paired_difference(counted, baseline, level=level)
    )
    return summary.assign(reached=first.notnull().mean("seed"), first=first)


def _warn_if_unequal(updates: "xr.DataArray", baseline: dict[str, Any]) -> None:
    theirs = updates.sel({name: label for name, label in baseline.items() if name in updates.dims}, drop=True)
    if (updates.variable != theirs.variable).any():
        warnings.warn(
            f"These arms made unequal numbers of updates, from {int(updates.min()):,} to "
            f"{int(updates.max()):,}, which may be all that sets them apart. Give the controls "
            "equal_steps=True.",
            stacklevel=3,
        )


def _check_variable(data: Any) -> None:
    import xarray as xr

    if not isinstance(data, xr.DataArray) or "seed" not in data.dims:
        raise ValueError("Expected one variable of a sweep with its seed axis. Pass, say, ds['error'].")
