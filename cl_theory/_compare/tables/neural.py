"""A study's network: its settings, its weights and its outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import special

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._core import checks
from cl_theory._core.padding import padded, round_up
from cl_theory._core.parameters import Params, Variables
from cl_theory._core.programs import DRAWING, program
from cl_theory._core.pytree import assign, pytree
from cl_theory.tasks import Dataset, Network
from cl_theory.tasks._base import input_size

if TYPE_CHECKING:
    from flax import nnx

BATCH, LEARNING_RATE = 64, 5e-3
MAX_HIDDEN, MAX_LAYERS = 4096, 16
_EPOCHS, _STEPS = 30, (400, 4000)


class Neural(NamedTuple):
    """A network, as `hidden` widths or a user's Flax `model`, and the updates that each stage makes."""

    hidden: tuple[int, ...] | None
    model: object
    steps: int
    learning_rate: float


class Weights(NamedTuple):
    """The network learns what is left once `offset`, the best constant, is added to its outputs."""

    variables: Variables
    offset: np.ndarray


def read_network(
    hidden: Sequence[int] | None,
    model: object,
    steps: int | None,
    learning_rate: float | None,
    sizes: Sequence[int],
) -> Neural | None:
    """`sizes` are the stages' rows, which set the usual number of steps."""
    if hidden is None and model is None:
        if steps is not None or learning_rate is not None:
            raise ValueError(
                "A linear model is solved exactly, with no steps or learning rate. Add --hidden."
            )
        return None
    if hidden is not None and model is not None:
        raise ValueError("hidden makes a model of its own. Pass hidden or model, not both.")
    if hidden is not None:
        widths = np.ravel(hidden).tolist()
        checks.whole("The number of hidden layers", len(widths), 1, MAX_LAYERS)
        hidden = tuple(checks.whole("Each width of hidden", width, 1, MAX_HIDDEN) for width in widths)
    if steps is None:
        steps = round(np.clip(_EPOCHS * np.mean(sizes) / BATCH, *_STEPS), -2).astype(int)
    rate = LEARNING_RATE if learning_rate is None else float(checks.size("learning_rate", learning_rate))
    if not 0 < rate < np.inf:
        raise ValueError(f"learning_rate is {rate}. Pass a positive number, such as {LEARNING_RATE}.")
    return Neural(hidden, model, checks.whole("steps", steps, 1, 10**6), rate)


@pytree
class _Offset(Network):
    offset: Array

    def _apply(self, params: Variables, x: Array, key: Array | None) -> tuple[Array, Params]:
        outputs, state = Network._apply(self, params, x, key)
        return outputs + self.offset.reshape(outputs.shape[1:]), state


def with_offset(task: Network, offset: np.ndarray) -> Network:
    shifted = object.__new__(_Offset)
    assign(shifted, **vars(task), offset=np.asarray(offset, float_type()))
    return shifted


def make_task(neural: Neural, labels: Labels, inputs: int) -> Network:
    """It gives the model and the loss. The rows come from a source."""
    x, y = np.zeros((2, inputs)), targets(labels, np.zeros((2, labels.outputs)))
    classes = labels.outputs if labels.loss == "softmax" else None
    model = neural.model if neural.hidden is None else _mlp((inputs, *neural.hidden, labels.outputs))
    return Network(Dataset(x, y, x, y, loss=labels.loss, classes=classes), model)


@functools.cache
def _mlp(sizes: tuple[int, ...]) -> "Callable[[nnx.Rngs], nnx.Module]":
    """Its last layer starts at zero, so that no source can help merely by taming a random start."""
    from cl_theory.models import MLP  # A linear study need not wait for Flax.

    def make(rngs: "nnx.Rngs") -> MLP:
        model = MLP(sizes, rngs=rngs)
        model.layers[-1].kernel[...] *= 0
        return model

    return make


def targets(labels: Labels, y: np.ndarray) -> np.ndarray:
    return y if labels.loss == "squared" else y[:, 0]


_init = program(lambda task, seed: task.init(jax.random.key(seed)), DRAWING)
_predict = jax.jit(Network.predict)


def first_weights(task: Network, draw: Draw) -> Weights:
    """Random ones, beside the target's best constant."""
    one_hot = draw.labels.classes is not None and draw.labels.loss == "squared"
    offset = special.softmax(draw.constant[0]) if one_hot else draw.constant[0]
    return Weights(jax.device_get(_init(task, draw.seed)), offset)


def outputs(task: Network, weights: Weights, x: np.ndarray) -> np.ndarray:
    """For encoded rows. The intercept and any padding are no inputs."""
    inputs = x[:, 1 : 1 + input_size(task)]
    found = _predict(task, weights.variables, padded(inputs, (round_up(len(x), 1, 256),), float_type()))
    return np.asarray(found, float)[: len(x)].reshape(len(x), -1) + weights.offset


def widened(weights: Weights, places: np.ndarray, inputs: int) -> Weights:
    """An MLP's weights for more inputs, with the old ones at `places`."""
    if len(places) == inputs:
        return weights
    weights = jax.tree.map(np.array, weights)
    first = weights.variables.trainable["layers"][0]
    old, first["kernel"] = first["kernel"], np.zeros((inputs, len(first["bias"])), first["bias"].dtype)
    first["kernel"][places] = old
    return weights
