"""Train and score the three arms for one budget and one seed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

import cl_theory as cl
from cl_theory._core.parameters import distance
from cl_theory._core.programs import DRAWING, program
from cl_theory._curriculum.draws import first_anchor
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.step import Memory
from cl_theory._runtime.checkpoints import Checkpoints
from cl_theory._train.saving import Saving
from cl_theory._train.stage_run import StageRun
from cl_theory.experiments._adversarial.presets import ANCHORED, DIRECT, RAMP, STAGES, Preset
from cl_theory.tasks import Adversarial, Network, Variables
from cl_theory.tasks._scoring import ATTACK_BYTES, in_batches

Images = tuple[np.ndarray, np.ndarray]
Record = dict[str, Any]
_CONSTANT = 0.99  # A model that gives this share of the images one class has collapsed.
_SHORT_SEEDS = 2**20  # Where the short runs' seeds begin, clear of the full runs'.


class Trained(NamedTuple):
    weights: Variables
    mu: float
    diverged: bool
    distances: tuple[float, ...]


def adam_with_warmup(peak: Array, length: Array) -> optax.GradientTransformation:
    """Adam, at a rate that rises over a stage's first 5% and falls to zero over its second half."""
    return optax.adam(lambda t: peak * jnp.minimum(1, jnp.minimum(20 * (t + 1), 2 * (length - t)) / length))


@dataclasses.dataclass(frozen=True)
class Runs:
    """`advance` hears of work done, in training steps or their equivalent."""

    preset: Preset
    network: Network
    validation: Images
    test: Images
    store: Checkpoints
    advance: Callable[[float], None] = lambda steps: None

    def full(self, budget: float, seed: int) -> dict[str, Record]:
        """Each arm's scores on the test images. The anchored arm takes the μ that is best on validation."""
        name = _name(budget, seed)

        def compute() -> dict[str, Record]:
            direct, ramp, *anchored = self._train(budget, seed, self.preset.steps, self.preset.mus, name)
            tried = [self._under_pgd(arm, self.validation, budget) for arm in anchored]
            best = max(range(len(tried)), key=lambda i: (not anchored[i].diverged, tried[i]))
            arms = {DIRECT: direct, RAMP: ramp, ANCHORED: anchored[best]}
            records = {
                arm: self.store.remember(f"{name}/{arm}", functools.partial(self._score, trained, budget))
                for arm, trained in arms.items()
            }
            records[ANCHORED]["candidates"] = [
                self._natural(arm, self.validation) | {"pgd": pgd}
                for arm, pgd in zip(anchored, tried, strict=True)
            ]
            return records

        return self.store.remember(name, compute)

    def short(self, budget: float, run: int, mu: float) -> dict[str, Record]:
        """Each arm's state after a few steps, on the validation images."""

        def compute() -> dict[str, Record]:
            arms = self._train(budget, _SHORT_SEEDS + run, self.preset.short_steps, [mu], None)
            return {
                arm: self._natural(trained, self.validation)
                for arm, trained in zip((DIRECT, RAMP, ANCHORED), arms, strict=True)
            }

        return self.store.remember(f"budget-{budget}/short-{run}-mu-{mu}", compute)

    def work_left(self, budget: float) -> int:
        """What `advance` will hear for this budget, given what is stored."""
        preset, left = self.preset, 0
        for name in (_name(budget, seed) for seed in range(preset.seeds)):
            if not self.store.has(name):
                saved = sum(
                    self.store.last_step(f"{name}/{stage.name}")
                    for stage in (self.store.folder / name).glob("*")
                )
                unscored = sum(not self.store.has(f"{name}/{arm}") for arm in (DIRECT, RAMP, ANCHORED))
                left += (
                    _stage_count(len(preset.mus)) * preset.steps - saved + unscored * self._scoring_steps()
                )
        stored = (
            any(self.store.folder.glob(f"budget-{budget}/short-{run}-*.json"))
            for run in range(preset.short_runs)
        )
        return left + sum(not each for each in stored) * _stage_count(1) * preset.short_steps

    def _train(
        self, budget: float, seed: int, steps: int, mus: Sequence[float], name: str | None
    ) -> list[Trained]:
        """The direct arm, the plain ramp, and a ramp for each μ. The ramps share their first stage."""
        preset, key = self.preset, jax.random.key(seed)

        def stage(before: Trained, label: str, share: float, mu: float, length: int) -> Trained:
            task = Adversarial(self.network, budget * share, bounds=(0, 1), steps=preset.attack_steps)
            solver = cl.Descent(
                adam_with_warmup,
                length,
                batch_size=preset.batch_size,
                peak=preset.learning_rate,
                length=float(length),
            )
            position = len(before.distances)
            described = cl.Stage(task, None, mu, solver, position=position)
            step = dataclasses.replace(
                prepare([[described]], None, Sharing(1.0, 0.0))[0][0], position=position
            )
            saving = (
                None if name is None else Saving(self.store, f"{name}/{label}", step, preset.checkpoint_every)
            )
            # The arms share a first stage, so this is `cl.train` a stage at a time.
            fit, _ = drive(
                step, StageRun(step, before.weights, Memory(), key), advance=self.advance, saver=saving
            )
            distances = (*before.distances, float(_distance(fit.params, before.weights)))
            return Trained(fit.params, mu, before.diverged or bool(fit.diverged), distances)

        start = Trained(_start(self.network, None, key), 0.0, False, ())
        arms = [stage(start, "direct-1", 1.0, 0.0, STAGES * steps)]
        # Random weights are nothing worth staying near, so the first stage has no anchor in any arm.
        first = stage(start, "ramp-1", 1 / STAGES, 0.0, steps)
        for label, mu in [(RAMP, 0.0), *((f"{ANCHORED}-{mu}", mu) for mu in mus)]:
            arms.append(first)
            for number in range(2, STAGES + 1):
                arms[-1] = stage(arms[-1], f"{label}-{number}", number / STAGES, mu, steps)
        return arms

    def _logits(self, trained: Trained) -> Partial:
        return Partial(Network.predict, self.network, trained.weights)

    def _natural(self, trained: Trained, images: Images) -> Record:
        classes = np.asarray(_classify(self._logits(trained), images[0]))
        constant = np.unique(classes, return_counts=True)[1].max() >= _CONSTANT * len(classes)
        status = "diverged" if trained.diverged else "collapsed" if constant else "trained"
        return {"natural": float(np.mean(classes == images[1])), "status": status}

    def _under_pgd(self, trained: Trained, images: Images, budget: float) -> float:
        logits = self._logits(trained)
        return float(np.mean(np.asarray(_classify(logits, _attack(logits, *images, budget))) == images[1]))

    def _score(self, trained: Trained, budget: float) -> Record:
        x, y = (array[: self.preset.worst_case_images] for array in self.test)
        worst = cl.attacks.robust_accuracy(
            self._logits(trained),
            x,
            y,
            jax.random.key(0),
            budget,
            queries=self.preset.queries,
            progress=lambda share: self.advance(share * self._scoring_steps()),
        )
        record = self._natural(trained, self.test) | {"pgd": self._under_pgd(trained, self.test, budget)}
        extras = {
            "masked": worst.masked,
            "after": worst.after,
            "mu": trained.mu,
            "distances": trained.distances,
        }
        return record | {"worst_case": worst.accuracy} | extras

    def _scoring_steps(self) -> int:
        """An estimate, from counts of forward passes."""
        preset = self.preset
        passes = 82 * len(self.test[0]) + (850 + 1.5 * preset.queries) * preset.worst_case_images
        return int(passes / (preset.batch_size * (2 * preset.attack_steps + 3)))


def _name(budget: float, seed: int) -> str:
    return f"budget-{budget}/seed-{seed}"


def _stage_count(mus: int) -> int:
    return 2 * STAGES + (STAGES - 1) * mus


_start, _distance = program(first_anchor, DRAWING), program(distance)


@jax.jit
def _classify(logits: Partial, x: Array) -> Array:
    """Scores that are not finite give no class."""
    scores = in_batches(lambda _, x: logits(x), x, max_bytes=ATTACK_BYTES)
    return jnp.where(jnp.all(jnp.isfinite(scores), axis=1), jnp.argmax(scores, axis=1), -1)


@jax.jit
def _attack(logits: Partial, x: Array, y: Array, budget: float) -> Array:
    return in_batches(
        lambda i, x, y: cl.attacks.pgd(logits, x, y, jax.random.key(i), budget), x, y, max_bytes=ATTACK_BYTES
    )
