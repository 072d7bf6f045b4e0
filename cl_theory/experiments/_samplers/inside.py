"""Looking inside a run: which rows a sampler chooses, and which groups a mixer draws from."""

import jax
import numpy as np
import xarray as xr
from jax import Array
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory._curriculum.draws import part_key
from cl_theory._curriculum.training import State
from cl_theory.experiments._samplers.arms import BATCH, ROWS, Condition, descent, network
from cl_theory.tasks._shuffle import shuffled_prefix

GROUPS, SHOWN, _BATCHES = 8, 12, 32
MOMENTS = {"early": 0.15, "late": 0.95}


@jax.jit
def _after(training: cl.Training, state: State, steps: int) -> State:
    return jax.lax.fori_loop(state.step, steps, lambda _, state: training.step(state), state)


@jax.jit
def _weights(state: State, losses: Array) -> Array:
    """How much each row of the draw counts, over many batches from this state."""

    def batch(key: Array) -> tuple[Array, Array]:
        chosen = state.settled.sample(state.source_state.sampler_state, key, BATCH)
        weights = state.settled.update(state.source_state.sampler_state, chosen, losses[chosen])[0]
        return chosen, weights / weights.sum()

    chosen, weights = jax.vmap(batch)(jax.random.split(jax.random.key(0), _BATCHES))
    return jax.numpy.bincount(chosen.ravel(), weights.ravel() / _BATCHES, length=len(losses))


def chosen_rows(data: Condition, curricula: dict[str, cl.Curriculum]) -> tuple[xr.Dataset, Figure]:
    """The share of each sampler's weight that falls on wrong labels, and a picture of typical rows."""
    key, rng, x = jax.random.key(0), np.random.default_rng(0), np.asarray(data.task.task.x)  # type: ignore[attr-defined]
    order, shares = np.asarray(shuffled_prefix(part_key(key, 0), ROWS, ROWS)), np.zeros((len(curricula), 2))
    figure = Figure(figsize=(10, 0.5 * len(curricula) + 0.9), layout="constrained")
    axes = figure.subplots(len(curricula), 2, squeeze=False)
    for row, (name, curriculum) in enumerate(curricula.items()):
        training = cl.Training(curriculum, 0, key)
        state = jax.jit(cl.Training.init)(training)
        for column, (moment, share) in enumerate(MOMENTS.items()):
            state = _after(training, state, int(share * training.steps))
            weights = np.asarray(
                _weights(state, cl.design.teacher_losses(data.task, state.params)[order]), float
            )
            shares[row, column] = 100 * weights @ data.wrong[order]
            shown = order[rng.choice(ROWS, SHOWN, replace=False, p=weights / weights.sum())]
            paper = np.where(data.wrong[shown, None, None, None], [1.0, 0.7, 0.55], 1.0)
            tiles = (1 - x[shown].reshape(SHOWN, 28, 28, 1)) * paper
            ax = axes[row, column]
            ax.imshow(np.hstack(tiles))
            ax.set(xticks=[], yticks=[], title=moment if row == 0 else "", frame_on=False)
            ax.text(1.01, 0.5, f"{shares[row, column]:.0f}%", transform=ax.transAxes, va="center")
        axes[row, 0].set_ylabel(name, rotation=0, ha="right", va="center")
    figure.suptitle(
        "Rows drawn by their weight. Orange ones have a wrong label, as does the share of the weight beside "
        "them.",
        fontsize=10,
    )
    coords = {"arm": list(curricula), "moment": list(MOMENTS)}
    return xr.Dataset({"wrong (%)": (("arm", "moment"), shares)}, coords), figure


def one_useful_group(images: "cl.data.Images", seeds: int, steps: int) -> xr.Dataset:
    """Seven of eight groups have random labels. Each seed's error, and the useful group's share."""
    rng = np.random.default_rng(0)
    rows, groups = rng.permutation(len(images.y_train))[: GROUPS * ROWS], np.arange(GROUPS * ROWS) // ROWS
    y = np.where(groups == 0, images.y_train[rows], rng.integers(10, size=len(rows)))
    task = network(images.x_train[rows], y, images.x_test, images.y_test)
    samplers = {"uniform": None, "mixer": cl.samplers.Mixer(groups)}

    def build(arm: str) -> cl.Curriculum:
        return cl.Curriculum([cl.Stage(task, len(rows), 0.0, descent(steps), sampler=samplers[arm])])

    results = cl.sweep(build, {"arm": list(samplers)}, seeds).isel(stage=-1, drop=True)
    useful = results["drawn"].isel(component=0, drop=True).where(results["arm"] == "mixer", 1 / GROUPS)
    return 100 * xr.Dataset({"error": results["error"], "useful": useful})
