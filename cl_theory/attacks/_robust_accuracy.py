"""The worst case over all the attacks, each run only on the examples that still stand."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory.attacks import _square
from cl_theory.attacks._apgd import adapt
from cl_theory.attacks._differences import differences
from cl_theory.attacks._pgd import ascend
from cl_theory.attacks._region import Bounds, Region, make_region
from cl_theory.attacks._victim import (
    Attempt,
    Logits,
    Victim,
    log_odds,
    logit_ratio,
    make_victim,
    margin,
    towards,
)

_PGD_STEPS, _TARGETED_STEPS = 40, 20
_ROUNDS = 10  # Square stops this often to drop the examples that it has broken.
_GRADIENT_FREE = ("square", "differences")
_MASKED_SHARE = 0.02  # A random search finds the odd example even when gradients are sound.

# From a batch, the point that the attack last reached on it, and a key.
Attack = Callable[[Victim, Region, Array, Array], Attempt]


class MaskedGradientWarning(UserWarning):
    """Attacks without gradients broke examples that all the attacks with gradients had missed."""


class Robustness(NamedTuple):
    """What survived. An attack can only prove an example weak, so `accuracy` is an upper bound.

    Attributes:
        accuracy: The fraction of examples that no attack broke.
        natural: The fraction classified correctly with no attack.
        after: The accuracy left after each attack and all before it, in the order they ran.
        robust: For each example, whether it survived.
        examples: A misclassified input for each example that did not, and otherwise the original.
        masked: Whether the gradient-free attacks took more than two further points.
    """

    accuracy: float
    natural: float
    after: dict[str, float]
    robust: np.ndarray
    examples: np.ndarray
    masked: bool


def robust_accuracy(
    logits: Logits,
    x: ArrayLike,
    y: ArrayLike,
    key: Array,
    budget: ArrayLike,
    norm: str = "linf",
    bounds: Bounds = (0.0, 1.0),
    *,
    steps: int = 100,
    targets: int = 9,
    queries: int = 5000,
    batch_size: int | None = None,
    progress: bool | Callable[[float], None] | None = None,
) -> Robustness:
    """Accuracy under each example's worst attack. It runs on the host, and is not AutoAttack.

    In order: PGD-40, APGD with the cross-entropy and with the DLR loss, PGD-20 towards each likely wrong
    class, Square, and finite differences. It warns with `MaskedGradientWarning` if the last two, which use
    no gradients, find much that the others missed.

    Args:
        logits: The model. A Flax module or a `jax.tree_util.Partial` compiles once for all weights.
        steps: The steps of each APGD. Zero skips it.
        targets: The most wrong classes to aim at, the likeliest first.
        queries: Square's queries. Finite differences run if their two for each entry are no more than this.
        batch_size: Examples attacked together. None is 64 on a CPU and 1,024 elsewhere.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook.
            A function is called instead, with each further fraction of the work done.
    """
    from cl_theory._runtime.progress import progress_bar  # Imported here to keep `import cl_theory` light.

    if checks.is_traced((x, y, key, budget)):
        raise ValueError("robust_accuracy runs on the host. Under jit or vmap, use one attack, such as pgd.")
    checks.key(key)
    region = make_region(x, budget, norm, bounds)
    victim, classes = make_victim(logits, region.centre, y)
    efforts = {"steps": steps, "targets": targets, "queries": queries}
    steps, targets, queries = (checks.whole(name, value, 0) for name, value in efforts.items())
    if batch_size is None:
        batch_size = 64 if jax.default_backend() == "cpu" else 1024
    size = min(checks.whole("batch_size", batch_size, 1), len(region.centre))

    clean = np.asarray(region.centre)
    reached, robust, after = clean.copy(), np.ones(len(clean), bool), {}
    plan = list(_plan(classes, clean[0].size, steps, targets, queries))
    work = sum(cost for _, cost, _ in plan)
    with progress_bar("Attacking", work, False if callable(progress) else progress) as advance:
        for number, (name, cost, attack) in enumerate(plan):
            _attack_standing(attack, victim, region, jax.random.fold_in(key, number), size, reached, robust)
            after[name] = float(robust.mean())
            advance(cost)
            if callable(progress):
                progress(cost / work)

    natural, accuracy = after.pop("natural"), float(robust.mean())
    with_gradients = min(value for name, value in after.items() if name not in _GRADIENT_FREE)
    masked = with_gradients - accuracy > max(_MASKED_SHARE, 1.5 / len(clean))
    if masked:
        warnings.warn(
            f"Attacks with gradients left {with_gradients:.1%}, and attacks without them {accuracy:.1%}. The "
            "model's gradients are masked, so its true accuracy may be lower still. Raise queries=, or "
            "attack a version without rounding, thresholds or randomness.",
            MaskedGradientWarning,
            stacklevel=2,
        )
    reached[robust] = clean[robust]
    return Robustness(accuracy, natural, after, robust, reached, masked)


def _attack_standing(
    attack: Attack, victim: Victim, region: Region, key: Array, size: int, reached: Any, robust: np.ndarray
) -> None:
    """Attack the examples that `robust` marks, a batch at a time, and update it and `reached`."""
    clean, labels = jax.device_get((region.centre, victim.y))
    standing = np.flatnonzero(robust)
    for start in range(0, len(standing), size):
        real = standing[start : start + size]
        rows = np.resize(real, size)  # One shape, so that each attack compiles once.
        batch = dataclasses.replace(victim, y=labels[rows]), dataclasses.replace(region, centre=clean[rows])
        found = jax.device_get(attack(*batch, reached[rows], jax.random.fold_in(key, start)))
        reached[real], robust[real] = found.x[: len(real)], ~found.fooled[: len(real)]


def _plan(
    classes: int, entries: int, steps: int, targets: int, queries: int
) -> Iterator[tuple[str, int, Attack]]:
    """Each pass over the examples, with its cost in forward passes."""
    yield "natural", 1, _natural
    yield "pgd", 2 * _PGD_STEPS, _pgd
    if steps:
        yield "apgd_ce", 2 * steps, functools.partial(_apgd, steps=steps, dlr=False)
    if classes > 2:
        if steps:
            yield "apgd_dlr", 2 * steps, functools.partial(_apgd, steps=steps, dlr=True)
        for rank in range(min(targets, classes - 1)):
            yield "targeted", 2 * _TARGETED_STEPS, functools.partial(_targeted, rank=rank)
    ends = np.unique(np.linspace(0, queries, _ROUNDS + 1).astype(int)).tolist()
    for first, last in itertools.pairwise(ends):
        yield "square", last - first, functools.partial(_search, first=first, last=last, queries=queries)
    if 2 * entries <= queries:
        yield "differences", 2 * entries, _differences


@jax.jit
def _natural(victim: Victim, region: Region, x: Array, key: Array) -> Attempt:
    return victim.attempt(margin, region.centre)


@jax.jit
def _pgd(victim: Victim, region: Region, x: Array, key: Array) -> Attempt:
    return ascend(victim, log_odds, region, key, _PGD_STEPS)


@functools.partial(jax.jit, static_argnames="steps")
def _apgd(victim: Victim, region: Region, x: Array, key: Array, steps: int, dlr: Any) -> Attempt:
    def objective(scores: Array, true: Array) -> Array:
        # Choosing as the program runs spares compiling the model for each loss.
        if scores.shape[1] < 3:
            return log_odds(scores, true)
        return jax.lax.cond(dlr, logit_ratio, log_odds, scores, true)

    return adapt(victim, objective, region, key, steps)


@jax.jit
def _targeted(victim: Victim, region: Region, x: Array, key: Array, rank: Any) -> Attempt:
    scores = victim.scores(region.centre)
    rivals = jnp.where(victim.y[:, None] == jnp.arange(scores.shape[1]), -jnp.inf, scores)
    return ascend(victim, towards(jnp.argsort(-rivals, axis=1)[:, rank]), region, key, _TARGETED_STEPS)


@jax.jit
def _search(
    victim: Victim, region: Region, x: Array, key: Array, first: Any, last: Any, queries: Any
) -> Attempt:
    x = jnp.where(first == 0, _square.first_guess(region, key), x)
    return _square.search(victim, region, x, key, first, last, queries)


@jax.jit
def _differences(victim: Victim, region: Region, x: Array, key: Array) -> Attempt:
    return differences(victim, region)
