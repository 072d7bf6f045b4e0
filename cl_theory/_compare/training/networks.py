"""The arms of a network. Each gets as many updates, as many candidates and the same early stopping."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from scipy import special

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.training.arms import Fitted, Request, Trained, Trainer, aged, best_candidate, in_fold
from cl_theory._compare.training.batching import run_all
from cl_theory._core import checks
from cl_theory._core.numerics import at_index, vectorised
from cl_theory._core.padding import padded, round_up
from cl_theory._core.parameters import Variables
from cl_theory._core.pytree import assign, pytree
from cl_theory._runtime import sharding
from cl_theory._solvers import base
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.problem import Problem, Validation
from cl_theory._solvers.sources import Sample
from cl_theory._solvers.table import Drawn, Table
from cl_theory._solvers.tuning import Rows
from cl_theory.tasks import Dataset, Network
from cl_theory.tasks._base import input_size

MUS, DECAYS = (0.0, 1e-3, 1e-2, 1e-1), (0.1, 0.3, 0.6, 0.85)
BATCH, LEARNING_RATE = 64, 5e-3
MAX_HIDDEN, MAX_LAYERS = 4096, 16
_EPOCHS, _STEPS, _MAX_VALIDATION = 30, (400, 4000), 2048


class Neural(NamedTuple):
    """A network, as `hidden` widths or a user's Flax `model`, and the updates that each stage makes."""

    hidden: tuple[int, ...] | None
    model: Any
    steps: int
    learning_rate: float


class Weights(NamedTuple):
    """The network learns what is left once `offset`, the best constant, is added to its outputs."""

    variables: Variables
    offset: Any


def read_network(
    hidden: Any, model: Any, steps: Any, learning_rate: Any, sizes: Sequence[int]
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
    offset: Any

    def _apply(self, params: Variables, x: Array, key: Array | None) -> tuple[Array, Any]:
        outputs, state = Network._apply(self, params, x, key)
        return outputs + self.offset.reshape(outputs.shape[1:]), state


def make_task(neural: Neural, labels: Labels, inputs: int) -> Network:
    """It gives the model and the loss. The rows come with each job."""
    x, y = np.zeros((2, inputs)), _targets(labels, np.zeros((2, labels.outputs)))
    classes = labels.outputs if labels.loss == "softmax" else None
    model = neural.model if neural.hidden is None else _mlp((inputs, *neural.hidden, labels.outputs))
    return Network(Dataset(x, y, x, y, loss=labels.loss, classes=classes), model)


@functools.cache
def _mlp(sizes: tuple[int, ...]) -> Any:
    """Its last layer starts at zero, so that no source can help merely by taming a random start."""
    from cl_theory.models import MLP  # A linear study need not wait for Flax.

    def make(rngs: Any) -> MLP:
        model = MLP(sizes, rngs=rngs)
        model.layers[-1].kernel[...] *= 0
        return model

    return make


def _targets(labels: Labels, y: np.ndarray) -> np.ndarray:
    return y if labels.loss == "squared" else y[:, 0]


class _Job(NamedTuple):
    rows: Rows
    held: Any
    held_weights: Any
    anchor: Weights
    mu: Any
    seed: Any


@pytree
class _ByWeight:
    """Draws each row with a chance in proportion to its weight. `totals` is their running sum."""

    rows: tuple[Array, Array]
    totals: Array

    def init(self, steps: ArrayLike) -> None:
        return None

    def sample(self, state: None, key: Array, step: Array, batch_size: int | None) -> Sample:
        points = self.totals[-1] * (1 - jax.random.uniform(key, (BATCH,), self.totals.dtype))
        return Sample(at_index(self.rows, jnp.searchsorted(self.totals, points)))

    def update(self, state: None, sample: Sample, losses: Array) -> tuple[None, None]:
        return None, None


def _descend(common: tuple[Network, Descent, int, int], jobs: _Job) -> tuple[Variables, Array]:
    """An arm that stands for several stages makes all their updates, and validates as often as each would."""
    network, solver, steps, stages = common

    def descend(job: _Job) -> tuple[Variables, Array]:
        task = object.__new__(_Offset)
        assign(task, **vars(network), offset=job.anchor.offset)
        (x, y, weights, _), start = job.rows, job.anchor.variables
        held = Table(
            task, (Drawn((x[job.held], y[job.held]), None, job.held_weights),), len(job.held), len(job.held)
        )
        validation = Validation(held, jnp.arange(len(job.held)), job.held_weights > 0)
        source, key = _ByWeight((x, y), jnp.cumsum(weights)), jax.random.key(job.seed)
        problem = Problem(start, start, job.mu, steps, key, held, source, BATCH, _validation=validation)
        end = base.advance(solver, problem, base.begin(solver, problem), 0, steps * stages)
        return base.solution(solver, problem, end), end.trainer.best.loss

    return vectorised(descend, jobs)


_init = jax.jit(lambda task, seed: task.init(jax.random.key(seed)))
_predict = jax.jit(Network.predict)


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


class NetworkTrainer(Trainer):
    """Fold 0 never trains. It stops each stage early, and chooses among its candidates."""

    def __init__(self, *arguments: Any, neural: Neural, inputs: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.inputs, self.task = inputs, make_task(neural, self.labels, inputs)
        self.solver = Descent(
            optax.adam, neural.steps, batch_size=BATCH, validation=0.2, learning_rate=neural.learning_rate
        )

    def trained(self, fit: Fitted, **chosen: float) -> Trained:
        return super().trained(fit, **chosen)._replace(outputs=functools.partial(outputs, self.task))

    def fit(self, requests: Sequence[Request]) -> list[Fitted]:
        return [fit for fit, _ in self._choose([[(request, mu) for mu in MUS] for request in requests])]

    def pooled(self) -> list[Trained]:
        """The target's rows stop it, as they do every other arm."""
        return [self.trained(fit) for fit in self.fit([self._aged(draw, 1.0) for draw in self.draws])]

    def recency_pooled(self) -> list[Trained]:
        chosen = self._choose(
            [[(self._aged(draw, decay), MUS[1]) for decay in DECAYS] for draw in self.draws]
        )
        return [self.trained(fit, decay=DECAYS[best]) for fit, best in chosen]

    def _aged(self, draw: Draw, decay: float) -> Request:
        return Request(draw, aged(draw, decay), stages=self.sources + 1)

    def _choose(self, rivals: list[list[tuple[Request, float]]]) -> list[tuple[Fitted, int]]:
        """The best of each list of candidates, and its place there."""
        if not rivals:
            return []
        # All jobs have one length, and any number of steps runs through one program: it compiles once.
        common = self.task, self.solver._any_length(), self.solver.steps, rivals[0][0][0].stages
        jobs = [self._job(*candidate) for candidates in rivals for candidate in candidates]
        done = run_all(
            lambda devices, stacked: jax.device_get(sharding.sharded(_descend, devices)(common, stacked)),
            jobs,
            self.alone,
            lambda rows: self.advance(rows / len(MUS)),
        )
        chosen, pairs = [], iter(zip(jobs, done, strict=True))
        for candidates in rivals:
            fits = [
                Fitted(Weights(variables, job.anchor.offset), loss, mu, bool(np.isfinite(loss)))
                for (_, mu), (job, (variables, loss)) in zip(candidates, pairs, strict=False)
            ]
            best = self._best(candidates[0][0], fits)
            chosen.append((fits[best], best))
        return chosen

    def _best(self, request: Request, fits: list[Fitted]) -> int:
        held = Rows(*(array[request.rows.fold == 0] for array in request.rows))
        return best_candidate(
            request.draw.labels,
            held,
            np.array([fit.score for fit in fits]),
            lambda: np.stack([outputs(self.task, fit.params, held.x) for fit in fits], axis=1),
        )

    def _job(self, request: Request, mu: float) -> _Job:
        draw, rows, length = request.draw, request.rows, len(request.draw.pooled.x)
        held, weights = np.flatnonzero(rows.fold == 0), rows.weights * ~in_fold(rows.fold, 0)
        if not weights.any():  # All its groups are for validation, so it passes its anchor on.
            weights, mu = rows.weights, np.inf
        held = held if len(held) else np.flatnonzero(weights)
        size = min(round_up(length // 4, 1, 32), _MAX_VALIDATION)
        held = held[np.linspace(0, len(held) - 1, min(size, len(held))).astype(int)]
        arrays = rows.x[:, 1 : 1 + self.inputs], _targets(self.labels, rows.y), weights
        if request.previous is None:
            one_hot = self.labels.classes is not None and self.labels.loss == "squared"
            offset = special.softmax(draw.constant[0]) if one_hot else draw.constant[0]
            anchor = Weights(jax.device_get(_init(self.task, draw.seed)), offset)
        else:
            anchor = request.previous.params
        return _Job(
            Rows._make([*(padded(array, (length,), float_type()) for array in arrays), None]),
            np.resize(held, size),
            padded(rows.weights[held], (size,), float_type()),
            anchor,
            np.asarray(mu, float_type()),
            np.int32(draw.seed),
        )
