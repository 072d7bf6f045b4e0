"""Gradual self-training on rotating MNIST, as Kumar, Ma and Liang (2020) set it up, and our variant."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from flax import nnx
from matplotlib.figure import Figure
from scipy import ndimage

import cl_theory as cl
from cl_theory._core import checks
from cl_theory.experiments._report import Folder, Report, produce

SOURCE, DRIFT, TARGET, WINDOW = 5000, 42_000, 2000, 2000
BATCH, KEEP, SCORED = 32, 0.9, 256
PUBLISHED = {"source model": 31.9, "direct": 33.0, "gradual": 87.9}
Digits = tuple[np.ndarray, np.ndarray]


class Arm(NamedTuple):
    """Every arm that self-trains makes the same number of updates, to within rounding."""

    window: int = WINDOW
    mu: float = 0.0
    shift: int = 0
    balanced: bool = False
    direct: bool = False


ARMS = {
    "source model": Arm(window=0),
    "direct": Arm(direct=True),
    "gradual": Arm(),
    "anchored": Arm(mu=0.01),
    "ours": Arm(window=1000, shift=2),  # The best of the pilots.
}
PILOTS = {
    "gradual": Arm(),
    "windows of 500": Arm(window=500),
    "windows of 1,000, shifts": Arm(window=1000, shift=2),
    "windows of 500, shifts, balanced": Arm(window=500, shift=2, balanced=True),
}


class _Net(nnx.Module):
    """The paper's network. In training it may move each image by up to `shift` pixels."""

    def __init__(self, shift: int, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.glorot_uniform()
        conv = functools.partial(
            nnx.Conv, kernel_init=init, conv_general_dilated=cl.models.conv_general_dilated
        )
        self.convolutions = nnx.List([conv(width, 32, (5, 5), 2, rngs=rngs) for width in (1, 32, 32)])
        self.dropout, self.norm = nnx.Dropout(0.5), nnx.BatchNorm(32, epsilon=1e-3, rngs=rngs)
        self.head, self.shift = nnx.Linear(4 * 4 * 32, 10, kernel_init=init, rngs=rngs), shift

    def __call__(self, x: jax.Array, train: bool, rngs: nnx.Rngs) -> jax.Array:
        if train and self.shift:
            wider = jnp.pad(x, [(0, 0), *[(self.shift, self.shift)] * 2, (0, 0)])
            corners = jax.random.randint(rngs(), (len(x), 2), 0, 2 * self.shift + 1)
            x = jax.vmap(lambda image, at: jax.lax.dynamic_slice(image, (*at, 0), x.shape[1:]))(
                wider, corners
            )
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return self.head(self.norm(self.dropout(x, rngs=rngs)).reshape(len(x), -1))


def self_training(
    seeds: int = 5,
    *,
    out: Folder | None = None,
    arms: Sequence[str] | None = None,
    pilot: bool = False,
    epochs: int = 10,
    progress: bool | None = None,
) -> Report:
    """Follow MNIST from 0° to 60° with labels only at the start, against the source model and a direct jump.

    Args:
        seeds: Runs of each arm. Each takes about three minutes on one core.
        out: A folder for the report and the finished seeds. A second call resumes from it.
        arms: Some of "source model", "direct", "gradual", "anchored" and "ours". None is all.
        pilot: Compare the candidates for our variant instead: turning the other way, and on other test
            digits.
        epochs: On the source, and on each window.
        progress: As in `cl.sweep`.

    Returns:
        A `Report` with each arm's accuracy on the target, and along the way.

    Example:
        >>> report = cl.experiments.self_training(seeds=2, arms=["gradual"])  # doctest: +SKIP
    """
    seeds, epochs = checks.whole("seeds", seeds, 1, 10_000), checks.whole("epochs", epochs, 1, 10_000)
    known = PILOTS if pilot else ARMS
    if unknown := set(arms or ()) - set(known):
        raise ValueError(f"Unknown arm {min(unknown)!r}. Choose some of: {'; '.join(known)}.")
    chosen = {name: arm for name, arm in known.items() if not arms or name in arms}
    return produce(lambda: _experiment(chosen, seeds, out, pilot, epochs, progress), out)


def _experiment(
    arms: dict[str, Arm], seeds: int, out: Folder | None, pilot: bool, epochs: int, progress: bool | None
) -> Report:
    source, drift, unlabelled, test = _digits(pilot)
    models = {arm.shift: functools.partial(_Net, arm.shift) for arm in arms.values()}

    def build(arm: str) -> cl.Curriculum:
        window, mu, shift, balanced, direct = arms[arm]

        def task(rows: Digits, scored: Digits | None = None) -> cl.tasks.Network:
            scored = scored or (rows[0][:SCORED], rows[1][:SCORED])
            return cl.tasks.Network(
                cl.tasks.Dataset(*rows, *scored, loss="softmax", classes=10), models[shift]
            )

        def solver(rows: float) -> cl.Descent:
            steps = round(epochs * rows / BATCH)
            return cl.Descent(
                optax.adam, steps, batch_size=BATCH, carry_state=True, replace=False, learning_rate=1e-3
            )

        stages = [cl.Stage(task(source), SOURCE, 0.0, solver(SOURCE))]
        for first in range(0, DRIFT, window) if window else ():
            rows = (
                unlabelled if direct else (drift[0][first : first + window], drift[1][first : first + window])
            )
            stages.append(
                cl.Stage(
                    cl.tasks.SelfLabelled(task(rows), KEEP, balanced=balanced),
                    window,
                    mu,
                    solver(KEEP * window),
                )
            )
        return cl.Curriculum([*stages, cl.Stage(task(test, test), 0)])

    def run(arm: str) -> xr.DataArray:
        """A store for each arm lets a later call add arms."""
        store = None if out is None else Path(out, "pilots" if pilot else "stores", arm)
        errors = cl.sweep(build, {"arm": [arm]}, seeds, store=store, progress=progress)["error"].load()
        return (100 - 100 * errors).drop_vars("updates", errors="ignore").rename("accuracy (%)")

    accuracy = {arm: run(arm) for arm in arms}
    final = xr.concat([each.isel(stage=-1, drop=True) for each in accuracy.values()], "arm")
    tables = {
        "accuracy": cl.summarize(final).assign_attrs(title="Accuracy (%) on digits turned by 55° to 60°"),
        "runs": final.reset_coords(drop=True).to_dataset(),
    }
    findings = []
    if "gradual" in arms:
        tables["paired"] = cl.paired_difference(final, {"arm": "gradual"})
        findings = [_against_gradual(tables["paired"].sel(arm=arm), arm) for arm in arms if arm != "gradual"]
    published = ", ".join(f"{arm} {value}" for arm, value in PUBLISHED.items())
    findings += [] if pilot else [f"Published: {published}."]
    settings = {
        "seeds": seeds,
        "pilot": pilot,
        "epochs": epochs,
        "arms": {n: a._asdict() for n, a in arms.items()},
    }
    followed = {name: each for name, each in accuracy.items() if arms[name].window and not arms[name].direct}
    return Report(settings, tables, {"self_training": _figure(followed, arms)} if followed else {}, findings)


def _digits(pilot: bool) -> list[Digits]:
    """The source, the drift, unlabelled digits at the target's angles, and the test. No digit is in two."""
    images, rng = cl.data.load("mnist"), np.random.default_rng(0)
    order = rng.permutation(len(images.y_train))
    ends = np.cumsum([SOURCE, DRIFT, WINDOW, TARGET, TARGET])
    *parts, reported, piloted, _ = np.split(order, ends)
    angles = (
        rng.uniform(0, 5, SOURCE),
        np.linspace(5, 60, DRIFT),
        *(rng.uniform(55, 60, n) for n in (WINDOW, TARGET)),
    )

    def turned(rows: np.ndarray, angles: np.ndarray) -> Digits:
        pairs = zip(images.x_train[rows, ..., 0], -angles if pilot else angles, strict=True)
        return np.stack([ndimage.rotate(*pair, reshape=False) for pair in pairs])[..., None], images.y_train[
            rows
        ]

    return list(map(turned, (*parts, piloted if pilot else reported), angles))


def _against_gradual(difference: xr.Dataset, arm: str) -> str:
    mean, low, high = (float(difference[name]) for name in ("mean", "low", "high"))
    return f"{arm}, less gradual: {mean:+.1f} points" + (
        f" ({low:+.1f} to {high:+.1f})." if np.isfinite(low) else "."
    )


def _figure(accuracy: dict[str, xr.DataArray], arms: dict[str, Arm]) -> Figure:
    along, angles = {}, np.linspace(5, 60, DRIFT // WINDOW + 1)[1:]
    for name, each in accuracy.items():
        stages = each.isel(arm=0, stage=slice(1, 1 + DRIFT // arms[name].window), drop=True)
        along[name] = stages.coarsen(stage=WINDOW // arms[name].window).mean().assign_coords(stage=angles)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    lines = xr.concat(list(along.values()), "arm").assign_coords(arm=list(along)).rename(stage="angle")
    ax = cl.plot.curves(lines, "angle", "arm", ax=figure.subplots())
    ax.set(title="Each window's accuracy at its own angle", xlabel="angle (°)")
    return figure
