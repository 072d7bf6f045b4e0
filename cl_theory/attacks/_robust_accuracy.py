"""The worst case over all the attacks, each run only on the examples that are still unbroken."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory.attacks import _square
from cl_theory.attacks._apgd import auto_ascend
from cl_theory.attacks._batches import Attack, attack_each, rounds, untouched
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

_PGD_STEPS = 40
_GRADIENT_FREE = ("square", "differences")
_MASKED_SHARE = 0.02  # A random search finds the odd example even when gradients are sound.


class MaskedGradientWarning(UserWarning):
    """Attacks without gradients broke examples that all the attacks with gradients had missed.

    On masked gradients, see [Athalye, Carlini and Wagner (2018)](https://arxiv.org/abs/1802.00420).

    Example:
        >>> import warnings
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> with warnings.catch_warnings(action="error", category=cl.attacks.MaskedGradientWarning):
        ...     found = cl.attacks.robust_accuracy(logits, x, y, jax.random.key(0), 0.2, steps=0, queries=0)
        >>> found.masked
        False
    """


class Robustness(NamedTuple):
    """What survived. An attack can only prove an example weak, so `accuracy` is an upper bound.

    Attributes:
        accuracy: The fraction of examples that no attack broke.
        natural: The fraction classified correctly with no attack.
        after: The accuracy left after each attack and all before it, in the order they ran.
        robust: For each example, whether it survived.
        examples: A misclassified input for each example that did not, and otherwise the original.
        masked: Whether the gradient-free attacks took more than two further points.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> found = cl.attacks.robust_accuracy(logits, x, y, jax.random.key(0), 0.2, steps=0, queries=0)
        >>> print(found.robust, found.after)
        [False  True] {'pgd': 0.5}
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

    In order: PGD-40, APGD with the cross-entropy and with the DLR loss, PGD-40 towards each likely wrong
    class, Square, and finite differences. It warns with `MaskedGradientWarning` if the last two, which use
    no gradients, find much that the others missed. After 1,000 queries, Square leaves out the examples
    whose margin shrinks too slowly to reach zero. `cl.attacks.square` never does.

    The idea of such an ensemble is from [Croce and Hein (2020)](https://arxiv.org/abs/2003.01690).

    Args:
        logits: The model. A Flax module or a `jax.tree_util.Partial` compiles once for all weights.
        x: The inputs.
        y: Their classes.
        key: Decides the attacks' draws.
        budget: The radius of the ball around each input.
        norm: "linf" or "l2".
        bounds: The range of an input's entries, or None for no limits.
        steps: The steps of each APGD. Zero skips it.
        targets: The most wrong classes to aim at, the likeliest first.
        queries: Square's queries. Finite differences run if their two for each entry are no more than this.
        batch_size: Examples attacked together. None is 16 on each core of a CPU, and 1,024 elsewhere.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook. A
            function is called instead, with each further fraction of the work done.

    Returns:
        A `Robustness`: the accuracy, which examples survived, and the inputs that broke the others.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> found = cl.attacks.robust_accuracy(logits, x, y, jax.random.key(0), 0.2, steps=0, queries=0)
        >>> print(found.natural, found.accuracy)
        1.0 0.5
    """
    from cl_theory._runtime.progress import progress_bar  # It loads Rich.

    if checks.is_traced((x, y, key, budget)):
        raise ValueError("robust_accuracy runs on the host. Under jit or vmap, use one attack, such as pgd.")
    checks.key(key)
    region = make_region(x, budget, norm, bounds)
    victim, classes = make_victim(logits, region.centre, y)
    _warn_of_probabilities(victim, region)
    efforts = {"steps": steps, "targets": targets, "queries": queries}
    steps, targets, queries = (checks.whole(name, value, 0) for name, value in efforts.items())
    if batch_size is None:
        batch_size = 16 if jax.default_backend() == "cpu" else 1024
    size = min(checks.whole("batch_size", batch_size, 1), len(region.centre))

    clean, found = np.asarray(region.centre), untouched(region)
    after, at_first, searched = {}, found.value, 0
    plan = list(_plan(classes, clean[0].size, steps, targets, queries))
    work = sum(cost for _, cost, _ in plan)
    with progress_bar("Attacking", work, False if callable(progress) else progress) as advance:
        for number, (name, cost, attack) in enumerate(plan):
            unbroken = ~found.fooled
            if name == "square":
                unbroken &= ~_square.stalled(norm, at_first, found.value, searched, queries)
                searched += cost
            attack_each(
                attack, victim, region, jax.random.fold_in(key, number), size, np.flatnonzero(unbroken), found
            )
            at_first = found.value.copy() if name == "natural" else at_first
            after[name] = float(np.mean(~found.fooled))
            advance(cost)
            if callable(progress):
                progress(cost / work)

    reached, robust = np.asarray(found.x), np.asarray(~found.fooled)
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


def _warn_of_probabilities(victim: Victim, region: Region) -> None:
    """One output is a score, whose sign is the class. A probability would put every example in class 1."""
    if jax.eval_shape(lambda logits, x: logits(x), victim.logits, region.centre).size != len(victim.y):
        return
    others = np.asarray(region.centre)[np.asarray(victim.y) == 0][:256]
    if len(others) and np.all(np.abs(np.asarray(victim.logits(jnp.asarray(others))) - 0.5) <= 0.5):
        warnings.warn(
            "The model's one output lies between 0 and 1 on class 0, so it may be a probability. It is read "
            "as a score, whose sign is the class: pass the model without its sigmoid.",
            stacklevel=3,
        )


def _plan(
    classes: int, entries: int, steps: int, targets: int, queries: int
) -> Iterator[tuple[str, int, Attack]]:
    """Each pass over the examples, with its cost in forward passes."""
    yield "natural", 1, _natural
    yield "pgd", 2 * _PGD_STEPS, functools.partial(_pgd, rank=-1)
    if steps:
        yield "apgd_ce", 2 * steps, functools.partial(_apgd, steps=steps, dlr=False)
    if classes > 2:
        if steps:
            yield "apgd_dlr", 2 * steps, functools.partial(_apgd, steps=steps, dlr=True)
        for rank in range(min(targets, classes - 1)):
            yield "targeted", 2 * _PGD_STEPS, functools.partial(_pgd, rank=rank)
    for first, last in rounds(queries):
        yield "square", last - first, functools.partial(_search, first=first, last=last, queries=queries)
    if 2 * entries <= queries:
        yield "differences", 2 * entries, _differences


@jax.jit
def _natural(victim: Victim, region: Region, x: Array, key: Array) -> Attempt:
    return victim.attempt(margin, region.centre)


@jax.jit
def _pgd(victim: Victim, region: Region, x: Array, key: Array, rank: int | Array) -> Attempt:
    """Towards the wrong class of this rank, or with −1 towards any. One program serves both."""

    def rival() -> Array:
        scores = victim.scores(region.centre)
        rivals = jnp.where(victim.y[:, None] == jnp.arange(scores.shape[1]), -jnp.inf, scores)
        return jnp.argsort(-rivals, axis=1)[:, rank].astype(victim.y.dtype)

    targeted = towards(jax.lax.cond(rank < 0, lambda: victim.y, rival))
    return ascend(
        victim, functools.partial(jax.lax.cond, rank < 0, log_odds, targeted), region, key, _PGD_STEPS
    )


@functools.partial(jax.jit, static_argnames="steps")
def _apgd(victim: Victim, region: Region, x: Array, key: Array, steps: int, dlr: bool | Array) -> Attempt:
    def objective(scores: Array, true: Array) -> Array:
        # Choosing as the program runs spares compiling the model for each loss.
        if scores.shape[1] < 3:
            return log_odds(scores, true)
        return jax.lax.cond(dlr, logit_ratio, log_odds, scores, true)

    return auto_ascend(victim, objective, region, key, steps)


@jax.jit
def _search(
    victim: Victim,
    region: Region,
    x: Array,
    key: Array,
    first: int | Array,
    last: int | Array,
    queries: int | Array,
) -> Attempt:
    x = jnp.where(first == 0, _square.initial_point(region, key), x)
    return _square.search(victim, region, x, key, first, last, queries)


@jax.jit
def _differences(victim: Victim, region: Region, x: Array, key: Array) -> Attempt:
    return differences(victim, region)
