"""Means over seeds, with intervals."""

from typing import TYPE_CHECKING, Any

from cl_theory._core import checks

if TYPE_CHECKING:
    import xarray as xr


def summarize(data: "xr.DataArray", *, level: float = 0.95) -> "xr.Dataset":
    """The mean over seeds, with Student's t interval: the variables `mean`, `low`, `high` and `sem`.

    A NaN is never skipped, so a failed run shows. One seed gives no interval. For a `Dataset` task the
    interval covers the draw of training rows, not that of the held-out rows, which all seeds share.

    Args:
        data: One variable of a sweep, such as `ds["error"]`.
        level: The interval's coverage.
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

    Arms share their draws, so this interval is usually narrower than either arm's own.

    Args:
        data: One variable of a sweep.
        baseline: Labels that select the baseline, such as `{"arm": "target only"}`.
        level: The interval's coverage.
    """
    _check_variable(data)
    try:
        reference = data.sel(baseline, drop=True)
    except KeyError:
        axes = {dim: data[dim].values.tolist() for dim in data.dims if dim != "seed"}
        raise ValueError(f"No arm has the labels {baseline}. Choose from {axes}.") from None
    return summarize(data.astype(float) - reference, level=level)


def _check_variable(data: Any) -> None:
    import xarray as xr

    if not isinstance(data, xr.DataArray) or "seed" not in data.dims:
        raise ValueError("Expected one variable of a sweep with its seed axis. Pass, say, ds['error'].")
