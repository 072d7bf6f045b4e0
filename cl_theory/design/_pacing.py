"""A curriculum that admits a table's rows from the easiest to the hardest."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.choices import Mu
from cl_theory.design._ramp import MAX_STAGES, strengths
from cl_theory.samplers._paced import PACINGS, check_pacing
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import innermost, with_innermost
from cl_theory.tasks._tables import subset, training_rows, with_rows

_ORDERS = ("easy_first", "reversed", "shuffled")


def paced(
    task: Task,
    difficulty: ArrayLike,
    stages: int,
    mu: Mu | Sequence[Mu] | None = None,
    *,
    pacing: str | Callable[[float], float] = "linear",
    start: float = 0.2,
    order: str = "easy_first",
    seed: int = 0,
    first_mu: Mu | None = None,
) -> Curriculum:
    """Train on a growing share of a `Dataset`'s rows, the easiest first, and on all of them at the end.

    Every stage is scored on all the held-out rows.

    On pacing functions, see [Hacohen and Weinshall (2019)](https://arxiv.org/abs/1904.03626).

    Args:
        task: A `Dataset`, which may be inside a `Network` or an `Adversarial`.
        difficulty: A score for each training row, in the order of the Dataset's own `x`. Lower is easier.
        stages: The number of stages.
        mu: Each stage's μ. None is `cl.Stage`'s default.
        pacing: "linear", "root", "quadratic", "exponential" or "step", from `start` to 1. Or your own
            function from the progress, which runs from 0 at the first stage to 1 at the last, to the share.
        start: The first stage's share of the rows.
        order: "easy_first", or one of its controls with the same sizes: "reversed" or "shuffled".
        seed: Breaks ties, and decides the shuffled order.
        first_mu: The first stage's μ, if it differs.

    Returns:
        A `Curriculum` whose stages each train on all the rows admitted so far.

    Example:
        >>> x = jnp.arange(100.0)[:, None]
        >>> task = cl.tasks.Dataset(x, x[:, 0], x, x[:, 0], loss="squared")
        >>> [stage.n for stage in cl.design.paced(task, x[:, 0], stages=3, pacing="exponential", start=0.25)]
        [25, 50, 100]
    """
    table = innermost(task)
    if not isinstance(table, Dataset):
        raise ValueError(
            f"Pacing sorts fixed rows, and a {type(table).__name__} has none. Use a Dataset, or a ramp."
        )
    if order not in _ORDERS:
        raise ValueError(f"Unknown order {order!r}. Choose one of: {', '.join(map(repr, _ORDERS))}.")
    scores = np.asarray(checks.finite("difficulty", difficulty), np.float64)
    if scores.shape != (table.rows,):
        raise ValueError(
            f"difficulty has shape {scores.shape}, but the Dataset has {table.rows} training rows. Score the "
            "rows of its own .x, which leaves out those that it held out."
        )
    rows = np.random.default_rng(seed).permutation(table.rows)
    if order != "shuffled":
        rows = rows[np.argsort(scores[rows] if order == "easy_first" else -scores[rows], kind="stable")]
    x, y = subset(training_rows(table), rows)

    def first(count: int) -> Task:
        # All stages hold the same arrays, and differ only in how many rows they may draw from.
        return with_innermost(task, with_rows(table, (x, y), count))

    counts = [max(round(share * table.rows), 1) for share in _shares(pacing, start, stages)]
    if max(counts) < table.rows:
        warnings.warn(
            f"The pacing function reaches only {max(counts):,} of the {table.rows:,} rows, so no stage "
            "trains on the rest. Make it give 1 at a progress of 1, unless that is what you want.",
            stacklevel=2,
        )
    mus = strengths(mu, first_mu, len(counts))
    return Curriculum(Stage(first(count), count, each) for count, each in zip(counts, mus, strict=True))


def _shares(pacing: Any, start: float, stages: int) -> list[float]:
    stages = checks.whole("stages", stages, 1, MAX_STAGES)
    check_pacing(pacing)
    if not 0 < start <= 1:
        raise ValueError(f"start is {start}. Pass a share above 0 and at most 1.")
    progress = np.linspace(0, 1, stages).tolist() if stages > 1 else [1.0]
    shares = [float(pacing(t) if callable(pacing) else PACINGS[pacing](start, t)) for t in progress]
    if not all(0 < share <= 1 + 1e-9 for share in shares):
        raise ValueError(f"The pacing function gave the shares {shares}. Keep each above 0 and at most 1.")
    return shares
