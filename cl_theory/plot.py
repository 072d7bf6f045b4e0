"""Plots of sweeps and diagnoses. Each returns the axes that it drew on.

`curves` and `heatmap` take one variable of a sweep, or a result of `cl.summarize` or `cl.paired_difference`.
"""

from typing import Any, cast

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from cl_theory._analysis.statistics import summarize

__all__ = ["curves", "diagnosis", "heatmap"]

# Okabe and Ito's colours, which stay distinct under colour blindness, and markers for print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvP"
_BESIDE: dict[str, Any] = {
    "loc": "upper left",
    "bbox_to_anchor": (1.01, 1),
    "borderaxespad": 0,
    "frameon": False,
}


def curves(
    data: xr.DataArray | xr.Dataset,
    x: str,
    hue: str | None = None,
    *,
    level: float = 0.95,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean over seeds against the axis `x`, with its interval, and one line for each `hue`.

    Positive values of `x` that span a factor of 50 or more get a logarithmic scale. Learning curves, with
    `x="step"`, do not, and have their stages' boundaries marked. Unless `task` is drawn, its last is meant.

    Args:
        data: One variable of a sweep, or a result of `cl.summarize` or `cl.paired_difference`.
        x: The name of the horizontal axis.
        hue: The name of an axis whose labels each get a line.
        level: The interval's coverage, unless `data` is already a summary.
        legend: Whether to draw a legend for `hue`.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Example:
        >>> import xarray as xr
        >>> from matplotlib.figure import Figure
        >>> errors = xr.DataArray([[0.2, 0.3], [0.1, 0.2]], {"mu": [0.1, 10.0]}, ("mu", "seed"))
        >>> cl.plot.curves(errors, "mu", ax=Figure().subplots()).get_xscale()
        'log'
    """
    summary = _summary(data, [x] if hue is None else [x, hue], level)
    learning = x == "step" and "stage_start" in summary.coords
    numeric = summary[x].dtype.kind in "iuf" and bool(np.isfinite(summary[x]).all())
    summary = summary.sortby(x) if numeric else summary
    positions = summary[x].values if numeric else np.arange(summary.sizes[x])
    ax = ax or _new_axes()

    lines = [summary] if hue is None else [summary.isel({hue: i}) for i in range(summary.sizes[hue])]
    handles = []
    for i, line in enumerate(lines):
        colour, marker = _COLOURS[i % len(_COLOURS)], _MARKERS[i % len(_MARKERS)]
        label = None if hue is None else _text(line[hue].item())
        spacing = max(len(positions) // 12, 1) if learning else None
        handles += ax.plot(
            positions, line["mean"], color=colour, marker=marker, markersize=4, markevery=spacing, label=label
        )
        ax.fill_between(positions, line["low"], line["high"], color=colour, alpha=0.2, linewidth=0)

    if learning:
        for start in np.setdiff1d(summary["stage_start"], 0):
            ax.axvline(start, color="0.4", linestyle=":", linewidth=1, zorder=0)
    elif not numeric:
        ax.set_xticks(positions, [_text(label) for label in summary[x].values])
    elif positions[0] > 0 and positions[-1] >= 50 * positions[0]:
        ax.set_xscale("log")
    elif positions.dtype.kind != "f":
        ax.locator_params(axis="x", integer=True)
    if hue is not None and legend:
        ax.legend(handles, [str(handle.get_label()) for handle in handles], title=_text(hue), **_BESIDE)
    ax.set(xlabel=_text(x), ylabel=_text(summary.attrs.get("of", "")))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, axis="y" if learning else "both")
    return ax


def heatmap(
    data: xr.DataArray | xr.Dataset,
    x: str,
    y: str,
    *,
    difference: bool = False,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean over seeds on two axes.

    Args:
        data: One variable of a sweep, or a result of `cl.summarize` or `cl.paired_difference`.
        x: The name of the horizontal axis.
        y: The name of the vertical axis.
        difference: Whether the colours diverge from zero. A cell's figure then stands in brackets if its
            interval holds zero.
        level: That interval's coverage, unless `data` is already a summary.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Example:
        >>> import xarray as xr
        >>> from matplotlib.figure import Figure
        >>> gains = xr.DataArray([[[1.0, 1.0], [-1.0, 2.0]]], dims=("n", "mu", "seed"))
        >>> ax = cl.plot.heatmap(gains, "mu", "n", difference=True, ax=Figure().subplots())
        >>> [text.get_text() for text in ax.texts]
        ['1.00', '(0.50)']
    """
    summary = _summary(data, [y, x], level).transpose(y, x)
    means = summary["mean"].values
    ax = ax or _new_axes()
    style: dict[str, Any] = {"cmap": "RdBu_r", "norm": CenteredNorm()} if difference else {"cmap": "viridis"}
    image = ax.imshow(means, origin="lower", aspect="auto", **style)
    ax.figure.colorbar(image, ax=ax, label=_text(summary.attrs.get("of", "")))

    if max(means.shape) <= 12:
        unclear = difference & ~((summary["low"] > 0) | (summary["high"] < 0)).values
        digits = int(np.clip(2 - np.floor(np.log10(np.abs(np.nan_to_num(means)).max() or 1)), 0, 6))
        brightness = image.to_rgba(means)[..., :3] @ [0.3, 0.6, 0.1]
        for (row, column), mean in np.ndenumerate(means):
            text = f"({mean:.{digits}f})" if unclear[row, column] else f"{mean:.{digits}f}"
            colour = "white" if brightness[row, column] < 0.5 and np.isfinite(mean) else "black"
            ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        ticks = np.arange(0, summary.sizes[name], 1 + (summary.sizes[name] - 1) // 12)
        axis.set_ticks(ticks, [_text(label) for label in summary[name].values[ticks]])
        axis.set_label_text(_text(name))
    return ax


def diagnosis(table: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Draw a result of `cl.diagnose`: each stage's risk, its guarantees, and the risk of not training.

    A guarantee that says nothing has a hollow marker, and under each stage stand its r and the n from
    which its bound says something.

    Args:
        table: The diagnosis.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> task = cl.tasks.SphereRegression(jnp.array([1.0, 0.0]))
        >>> table = cl.diagnose(cl.Curriculum([cl.Stage(task, n=30)]), seeds=8)
        >>> cl.plot.diagnosis(table, ax=Figure().subplots()).get_ylabel()
        'excess risk'
    """
    if not isinstance(table, xr.Dataset) or "envelope" not in table:
        raise ValueError("Expected a diagnosis. Pass the result of cl.diagnose(curriculum).")
    ax, stages = ax or _new_axes(), table["stage"].values
    guarantees = (("bound", "vacuous", "(r, α) bound"), ("envelope", "envelope_vacuous", "envelope bound"))
    for (name, flag, label), colour, marker in zip(guarantees, _COLOURS[1:], _MARKERS[1:], strict=False):
        ax.plot(stages, table[name], color=colour, marker=marker, label=label)
        ax.plot(stages, table[name].where(table[flag]), marker, color=colour, markerfacecolor="white")
    ax.plot(stages, table["untrained"], "k_--", linewidth=1, markersize=10, label="not training")
    if "target_only" in table:
        ax.plot(
            stages,
            table["target_only"],
            color=_COLOURS[3],
            marker="D",
            linestyle="",
            label="this stage alone",
        )
    ax.plot(stages, table["measured"], color=_COLOURS[0], marker="o", label="measured")
    ax.vlines(stages, table["low"], table["high"], color=_COLOURS[0], linewidth=3)
    shown = stages[:: 1 + (len(stages) - 1) // 8]
    ax.set_xticks(shown, [_stage_label(table.isel(stage=stage)) for stage in shown])
    ax.set(xlabel="stage", ylabel="excess risk", yscale="log")
    ax.margins(x=0.08)
    ax.legend(title="hollow: says nothing" if table["vacuous"].any() else None, **_BESIDE)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _stage_label(row: xr.Dataset) -> str:
    needed = float(row.get("n_needed", np.nan))
    more = "" if np.isnan(needed) else f"\nn ≥ {needed:,.0f}" if np.isfinite(needed) else "\nno n will do"
    return f"{int(row['stage'])}\nr = {float(row['radius']):.2g}{more}"


def _summary(data: xr.DataArray | xr.Dataset, dims: list[str], level: float) -> xr.Dataset:
    """The summary over just `dims`. Unless stages are drawn, the last one is meant."""
    if isinstance(data, xr.DataArray) and "step" in data.dims and "seed" not in data.dims:
        data = data.expand_dims("seed")  # The one run of `cl.train`.
    summary = (
        data if isinstance(data, xr.Dataset) and "sem" in data else summarize(cast(Any, data), level=level)
    )
    if "stage" in summary.dims and "stage" not in dims:
        summary = summary.isel(stage=-1)
    if "task" in summary.dims and "task" not in dims and "stage_start" in summary.coords:
        summary = summary.isel(task=-1)
    summary = summary.squeeze([dim for dim, size in summary.sizes.items() if size == 1 and dim not in dims])
    if sorted(map(str, summary.dims)) != sorted(dims):
        raise ValueError(
            f"The plot draws the axes {dims}, but the data has {list(summary.dims)}. "
            "Name axes that it has, and fix the others with .sel()."
        )
    return summary


def _new_axes() -> Axes:
    import matplotlib.pyplot as plt  # Only here, since importing it chooses a display backend.

    return plt.subplots(layout="constrained")[1]


def _text(value: Any) -> str:
    """A label that Matplotlib will not read as a formula."""
    return f"{value:.3g}" if isinstance(value, float | np.floating) else str(value).replace("$", r"\$")
