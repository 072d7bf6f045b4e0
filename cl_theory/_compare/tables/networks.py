"""A network's arms: run by the engine, and tuned as those of any curriculum are."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._compare.curricula.arms import Variant
from cl_theory._compare.data.draws import Alone, Draw
from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.splits import Data
from cl_theory._compare.tables import arms, neural
from cl_theory._compare.tables.arms import Arm, Leg
from cl_theory._compare.tables.fits import Fitted, Trained, in_fold, weighted
from cl_theory._compare.tables.neural import BATCH, Neural, Weights
from cl_theory._core.numerics import at_index
from cl_theory._core.padding import padded, round_up
from cl_theory._core.parameters import Variables
from cl_theory._core.pytree import pytree, unchecked
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.factors import faster
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.scores import gives_chances, softened
from cl_theory._curriculum.step import Step
from cl_theory._runtime.pool import Workers, moved
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.sources import Sample
from cl_theory._solvers.tuning import Rows
from cl_theory._train import tuning
from cl_theory._train.walk import Visit, walk
from cl_theory.tasks import Network
from cl_theory.tasks._base import params_like
from cl_theory.tasks._objective import objective_of

MUS, DECAYS = (0.0, 0.01, 0.1), (0.3, 0.1, 0.7)
_LISTED, _MAX_LISTED = 16, 1 << 22  # A list has so many places for each row, up to a limit.
_SMALL = 1 << 18  # The entries of a table that may be padded freely.


@pytree
class _Listed:
    """A batch is a stretch of `numbers`, a shuffled list that has each row as often as its weight says.

    It may start at so many `places`.
    """

    rows: tuple[Array, Array]
    numbers: Array
    places: np.uint32

    def init(self, steps: ArrayLike) -> None:
        return None

    def sample(self, state: None, key: Array, step: Array, batch_size: int | None) -> Sample:
        start = jax.random.key_data(key)[0] % self.places
        return Sample(at_index(self.rows, lax.dynamic_slice_in_dim(self.numbers, start, BATCH)))

    def update(self, state: None, sample: Sample, losses: Array) -> tuple[None, None]:
        return None, None


@dataclasses.dataclass(eq=False)
class Networks:
    """A `Learner`. Other seeds may train on this one's test rows, so each seed is tuned by itself."""

    draws: Sequence[Draw]
    stages: int
    start: Fitted | None
    advance: Callable[[float], None]
    neural: Neural
    data: Data

    def __post_init__(self) -> None:
        self.task = neural.make_task(self.neural, self.draws[0].labels, self.data.features.width - 1)
        self.solver = Descent(
            optax.adam, self.neural.steps, batch_size=BATCH, learning_rate=self.neural.learning_rate
        )
        self._known: dict[Hashable, Trained] = {}

    def train(self, arm: Arm) -> list[Trained]:
        def one(draw: Draw, device: jax.Device | None) -> Trained:
            variants, own = self._variants(arm, draw), None
            if arms.is_target_alone(variants[0].curriculum):
                own = draw.whole_budget if arm == "all_on_target" else draw.target
            # With one or two sources, other orders repeat one another.
            if (name := (id(draw), id(own), arms.legs(variants[0].curriculum))) not in self._known:
                self._known[name] = _Seed(self, draw, own, device).tuned(variants)
            self.advance(int(np.count_nonzero(draw.pooled.weights)))
            return self._known[name]

        return list(Workers.of((params_like(self.task), self.task.frozen)).map(one, self.draws))

    def _variants(self, arm: Arm, draw: Draw) -> list[Variant]:
        """Every arm has as many: values of μ, or else of the decay."""
        found = []
        for mu in MUS[:1] if arm == "recency_pooled" else MUS:
            curriculum = arms.as_curriculum(self.task, self.stages, mu)
            if self.start is not None:
                curriculum = Curriculum(dataclasses.replace(stage, mu=mu) for stage in curriculum)
            own = arms.variants(arm, curriculum, draw.shuffled, DECAYS)
            found += [Variant(each.curriculum, each.settings | {"mu": mu}) for each in own]
        return found


class _Seed:
    """One draw's runs of one arm. Fold 0 of the target tunes it, and then all the rows train it."""

    def __init__(self, study: Networks, draw: Draw, own: Alone | None, device: jax.Device | None) -> None:
        self.study, self.draw, self.own, self.device = study, draw, own, device
        self.rows = weighted(draw, np.ones(len(draw.stages))) if own is None else own.rows
        # All arms have arrays of one length, so that they compile once. So has the learning curve, if small.
        self.length, whole = len(draw.pooled.x), round_up(len(study.data.y), 1)
        self.capacity = max(self.length, whole if whole * study.data.features.width <= _SMALL else 0)
        self.arrays = jax.device_put(self._arrays(self.rows, self.capacity), device)
        order = np.random.default_rng(draw.seed).permutation(_places(self.length))
        self.order, self.key = np.resize(order, _places(self.capacity) + BATCH), jax.random.key(draw.seed)
        held = np.flatnonzero(self.rows.fold == 0)
        held = held if len(held) else np.flatnonzero(self.rows.fold >= 0)
        held = held[:: -(-len(held) // tuning.MAX_VALIDATION)]
        self.held = Rows(*(array[held] for array in self.rows))
        size = min(round_up(self.length // 4, 1, 32), tuning.MAX_VALIDATION)
        self.held_arrays = jax.device_put(self._arrays(self.held, max(size, round_up(len(held), 1))), device)
        self.first = study.start.params if study.start else neural.first_weights(study.task, draw)
        self.task = neural.with_offset(study.task, self.first.offset)
        self.marks = _marks(study.neural.steps, study.stages)
        self._source, self._steps = functools.cache(self._listed), functools.cache(self._prepared)

    def tuned(self, variants: list[Variant]) -> Trained:
        untrained = self._seen(self.first.variables)

        def validate(trial: tuning.Trial) -> np.ndarray:
            seen, curriculum = [untrained], variants[trial.variant].curriculum
            self._run(curriculum, trial.power, self.marks, lambda *at: seen.append(self._seen(at[-1])), True)
            return self._scores(seen)

        tuned = tuning.tune({"": len(variants)}, [0], [0], lambda trials: list(map(validate, trials)), True)
        ((variant, power, stop),), params = tuned[""].choices, self.first.variables
        curriculum, settings = variants[variant]
        if stop:
            params = self._run(curriculum, power, self.marks[stop - 1 : stop], lambda *_: None, False)
        fit = Fitted.given(
            Weights(jax.device_get(params), self.first.offset), settings["mu"], _finite(params)
        )
        return Trained(
            fit,
            settings | {"factor": tuning.STEP**power, "stop": float(stop and self.marks[stop - 1])},
            tuple(fit._replace(mu=np.asarray(stage.mu)) for stage in curriculum),
            self.own and self.own.scaling,
            functools.partial(neural.outputs, self.study.task),
        )

    def _run(
        self, curriculum: Curriculum, power: int, marks: np.ndarray, visit: Visit, validating: bool
    ) -> Variables:
        steps = [
            step
            if step.trainer is None
            else unchecked(step, trainer=faster(step.trainer, tuning.STEP**power))
            for step in self._steps(curriculum, validating)
        ]
        params, key = jax.device_put(self.first.variables, self.device), moved(self.key, self.device)
        for _, trained in walk(steps, params, key, marks, visit):
            params = trained.params
        return params

    def _prepared(self, curriculum: Curriculum, validating: bool) -> list[Step]:
        stages = []
        for index, stage in enumerate(curriculum):
            source, mu = None, stage.mu
            if stage.examples:
                source, has_rows = self._source(arms.leg(stage, index), validating)
                mu = mu if has_rows else np.inf  # All its groups validate, so it passes its anchor on.
            n = min(stage.examples, 1)
            stages.append(unchecked(stage, task=self.task, n=n, mu=mu, source=source, position=None))
        return moved(prepare([stages], self.study.solver, Sharing(1.0, None))[0], self.device)

    def _listed(self, leg: Leg, validating: bool) -> tuple[_Listed, bool]:
        weights = self.rows.weights
        if self.own is None:
            factors = np.zeros(len(self.draw.stages))
            factors[list(leg.positions)] = leg.factors or 1
            weights = weighted(self.draw, factors).weights
        if validating:
            grouped = self.study.data.groups is not None
            weights = weights * ~(in_fold(self.rows.fold, 0) if grouped else self.rows.fold == 0)
        totals = np.cumsum(weights if weights.any() else self.rows.weights, dtype=float)
        places = _places(self.length)
        numbers = np.searchsorted(totals, (np.arange(places) + 0.5) / places * totals[-1]).astype(np.int32)
        listed = _Listed(self.arrays, jax.device_put(numbers[self.order], self.device), np.uint32(places))
        return listed, bool(weights.any())

    def _arrays(self, rows: Rows, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The intercept and any padding are no inputs."""
        x, y = rows.x[:, 1 : self.study.data.features.width], neural.targets(self.draw.labels, rows.y)
        return padded(x, (length,), float_type()), padded(y, (length,), float_type())

    def _seen(self, params: Variables) -> tuple[Array, Array]:
        return _losses(self.task, params, *self.held_arrays)

    def _scores(self, seen: list[tuple[Array, Array]]) -> np.ndarray:
        """Those of `scores.Guided` at each mark, by the study's own metric. They end where it overflows."""
        labels, count, weights = self.draw.labels, len(self.held.x), self.held.weights
        outputs, losses = (np.array(each, float)[:, :count] for each in zip(*seen, strict=True))
        outputs = outputs.reshape(len(seen), count, -1)
        sound = np.logical_and.accumulate(np.isfinite(outputs.sum(axis=2) + losses).all(axis=1))
        scores = np.full((3, len(seen)), np.nan)
        errors = labels.errors(outputs[sound].swapaxes(0, 1), labels.unencode(self.held.y)).mean(axis=0)
        counts_errors = labels.metric.name.endswith("error") and gives_chances(objective_of(self.task).loss)
        guides = softened(errors, losses[sound], weights) if counts_errors else errors
        scores[:, sound] = guides, np.average(losses[sound], 1, weights), errors
        return scores


def _places(rows: int) -> int:
    return max(min(_LISTED * rows, _MAX_LISTED), rows)


def _marks(steps: int, stages: int) -> np.ndarray:
    """A few rows are overfitted soon, so marks lie close at the start of training and of its last stage."""
    early, before = steps / 32, steps * (stages - 1)
    marks = np.r_[np.geomspace(early, before + steps, 8), before + np.geomspace(early, steps, 6), before]
    return np.setdiff1d(marks.round().astype(int), [0])


def _finite(params: Variables) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


@jax.jit
def _losses(task: Network, params: Variables, x: Array, y: Array) -> tuple[Array, Array]:
    return task.predict(params, x), task.training_loss(params, x, y, None)[0]
