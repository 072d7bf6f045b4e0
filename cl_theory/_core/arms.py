"""What each control is. A curriculum, a table and a `Schedule` all build theirs by these rules."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

MEANINGS = {
    "curriculum": "the stages in their own order",
    "rescaled": "the curriculum, with its last anchor shrunk by a tuned factor",
    "curvature": "each stage in turn, held firmly where earlier ones had evidence",
    "target_only": "the target alone, with as many of its rows and as many updates",
    "sources_only": "the curriculum, without the target's stage",
    "pooled": "all rows together",
    "recency_pooled": "all rows together, older stages weighing less",
    "mixed": "all the stages at once, each with its share of the updates",
    "replay": "the sources mixed, then the target with a tuned share of them replayed",
    "reversed": "the curriculum, with the stages before its last in reverse order",
    "shuffled": "the curriculum, with the stages before its last in another order",
    "unanchored": "the curriculum with μ = 0, and no sampler or weights",
    "no_sampler": "the curriculum, with every row drawn and weighed alike",
    "constant": "the mean or commonest class of the target's rows",
    "all_on_target": "as many rows as the curriculum uses, all from the target",
    "trees_target_only": "gradient-boosted trees on the target's rows alone",
    "trees_pooled": "gradient-boosted trees on all rows together",
}
PLAIN = ("target_only", "mixed", "replay")  # They need no curriculum.
REPLAY = (0.1, 0.0, 0.3, 0.6)  # The likeliest to win is first, since the rate is first tuned for it.


def source_order(sources: int, rng: np.random.Generator | None = None) -> list[int]:
    """Every stage's index: the sources reversed, or shuffled if there is a generator, and the target last."""
    order = list(range(sources))[::-1] if rng is None else rng.permutation(sources).tolist()
    while rng is not None and sources > 1 and order == sorted(order):
        order = rng.permutation(sources).tolist()
    return [*order, sources]


def third_order(sources: int, seed: int = 0) -> list[int]:
    """A shuffled order that is not the reverse either. There must be three sources."""
    rng, backwards = np.random.default_rng(seed), source_order(sources)
    orders = (source_order(sources, rng) for _ in itertools.count())
    return next(order for order in orders if order != backwards)


def replayed(used: ArrayLike, is_target: ArrayLike, share: float) -> np.ndarray:
    """The shares that give the sources `share` of the rows, in the proportions in which they were `used`."""

    def spread(among: np.ndarray) -> np.ndarray:
        amounts = among * np.asarray(used, float)
        amounts = amounts if amounts.any() else among
        return amounts / max(amounts.sum(), 1e-30)

    target = np.asarray(is_target, bool)
    return share * spread(~target) + (1 - share) * spread(target)
