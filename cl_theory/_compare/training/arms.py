"""The ways to use the stages. Each trains many draws together, and tunes on their training rows alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_theory._compare.data.draws import Alone, Draw
from cl_theory._compare.data.features import Scaling, float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.data.metrics import METRICS
from cl_theory._curriculum.anchors import recency
from cl_theory._curriculum.controls import source_order
from cl_theory._solvers.tuning import Rows

ARMS = {
    "curriculum": "each stage in turn, anchored to the one before",
    "rescaled": "the curriculum, with its last anchor shrunk by a tuned factor",
    "curvature": "each stage in turn, held firmly where earlier ones had evidence",
    "target_only": "the target's rows alone",
    "sources_only": "the curriculum, stopped before the target",
    "pooled": "all rows together",
    "recency_pooled": "all rows together, older stages weighing less",
    "reversed": "the curriculum, with the sources in reverse order",
    "shuffled": "the curriculum, with the sources in random order",
    "constant": "the mean or commonest class of the target's rows",
    "all_on_target": "as many rows as the curriculum uses, all from the target",
    "trees_target_only": "gradient-boosted trees on the target's rows alone",
    "trees_pooled": "gradient-boosted trees on all rows together",
}
# These need further labels or another library, so none is called the best, or saved.
YARDSTICKS = ("all_on_target", "trees_target_only", "trees_pooled")


class Fitted(NamedTuple):
    """A stage's fit, with its validation loss as `score`.

    `curvature` is what a curved stage passes on, and `by_fold` holds the fit without each fold's groups.
    """

    params: Any
    score: Any
    mu: Any
    converged: Any
    curvature: Any = None
    by_fold: Any = None


def linear_outputs(params: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ params[: x.shape[1]]


class Trained(NamedTuple):
    """An arm's result on one draw, with what tuning chose, and the fits of its stages if it has several.

    `scaling` is the arm's own, if it does not use the draw's. `outputs` takes its parameters and some rows.
    """

    fit: Fitted
    chosen: dict[str, float]
    stages: tuple[Fitted, ...] = ()
    scaling: Scaling | None = None
    outputs: Callable[[Any, np.ndarray], np.ndarray] = linear_outputs


class Request(NamedTuple):
    """Rows to fit, anchored at `scale` times `previous`, and how many stages' updates the fit may make."""

    draw: Draw
    rows: Rows
    previous: Fitted | None = None
    scale: float = 1.0
    stages: int = 1


class Trainer:
    """Has a method for each arm, which gives one result a draw. Each kind of model adds its own `fit`.

    `start` is a model to go on from. Otherwise an arm starts from the best constant for its first rows.
    A start at zero would let any source help, merely by knowing the labels' offset or their base rate.

    `alone` is for a single model, which would leave a vectorised call's other lanes empty. `advance` hears of
    the rows that have been trained on.
    """

    def __init__(
        self,
        draws: Sequence[Draw],
        start: Fitted | None = None,
        alone: bool = False,
        advance: Callable[[float], None] = lambda rows: None,
    ) -> None:
        self.draws, self.start, self.alone, self.advance = draws, start, alone, advance
        self.labels, self.sources = draws[0].labels, len(draws[0].stages) - 1
        self._chains: dict[tuple[int, tuple[int, ...]], tuple[Fitted, ...]] = {}

    def fit(self, requests: Sequence[Request]) -> list[Fitted]:
        raise NotImplementedError

    def trained(self, fit: Fitted, **chosen: float) -> Trained:
        return Trained(fit, {**chosen, "mu": float(fit.mu)})

    def curriculum(self) -> list[Trained]:
        return self._in_order(lambda draw: range(self.sources + 1))

    def sources_only(self) -> list[Trained]:
        return self._in_order(lambda draw: range(self.sources))

    def reversed(self) -> list[Trained]:
        return self._in_order(lambda draw: source_order(self.sources))

    def shuffled(self) -> list[Trained]:
        return self._in_order(lambda draw: draw.shuffled)

    def without(self, source: int) -> list[Trained]:
        return self._in_order(lambda draw: [each for each in range(self.sources + 1) if each != source])

    def target_only(self, stages: int | None = None) -> list[Trained]:
        return self._alone([draw.target for draw in self.draws], stages or self.sources + 1)

    def all_on_target(self) -> list[Trained]:
        return self._alone([draw.whole_budget for draw in self.draws if draw.whole_budget], self.sources + 1)

    def pooled(self) -> list[Trained]:
        fits = self.fit([Request(draw, draw.pooled, stages=self.sources + 1) for draw in self.draws])
        return [self.trained(fit) for fit in fits]

    def constant(self) -> list[Trained]:
        return [Trained(Fitted(draw.constant, np.nan, np.inf, True), {}) for draw in self.draws]

    def _alone(self, parts: Sequence[Alone], stages: int) -> list[Trained]:
        fits = self.fit([Request(d, p.rows, stages=stages) for d, p in zip(self.draws, parts, strict=True)])
        return [self.trained(f)._replace(scaling=p.scaling) for p, f in zip(parts, fits, strict=True)]

    def _in_order(self, order: Callable[[Draw], Sequence[int]]) -> list[Trained]:
        """Train through these stages. Arms that begin with the same ones share that work."""
        orders = [tuple(order(draw)) for draw in self.draws]
        for length in range(1, len(orders[0]) + 1):
            wanted = [(i, o[:length]) for i, o in enumerate(orders) if (i, o[:length]) not in self._chains]
            before = [self._chains.get((i, stages[:-1]), ()) for i, stages in wanted]
            # The target gets the updates of any source that was left out.
            spare = self.sources + 1 - length if orders[0][length - 1] == self.sources else 0
            requests = [
                Request(
                    self.draws[i],
                    self.draws[i].stages[stages[-1]],
                    fits[-1] if fits else self.start,
                    stages=1 + spare,
                )
                for (i, stages), fits in zip(wanted, before, strict=True)
            ]
            for key, fits, fit in zip(wanted, before, self.fit(requests), strict=True):
                self._chains[key] = (*fits, fit)
        chains = [self._chains[key] for key in enumerate(orders)]
        return [self.trained(fits[-1])._replace(stages=fits) for fits in chains]


def aged(draw: Draw, decay: float) -> Rows:
    """All the rows, weighted by decay^age, and scored on the target's alone."""
    weights = (draw.pooled.weights * recency(decay, draw.ages)).astype(float_type())
    return draw.pooled._replace(weights=weights, fold=unscored(draw.pooled.fold, draw.ages > 0))


def unscored(fold: np.ndarray, where: Any) -> np.ndarray:
    """Fold k becomes −2 − k. No negative fold is scored, but `in_fold` still tells which one it was."""
    return np.where(where & (fold >= 0), -2 - fold, fold)


def in_fold(fold: np.ndarray, number: int) -> np.ndarray:
    return (fold == number) | (fold == -2 - number)


def best_candidate(labels: Labels, rows: Rows, losses: np.ndarray, outputs: Callable[[], np.ndarray]) -> int:
    """By the metric, with the loss to break ties. `outputs` gives the scored rows', held out."""
    losses, scored = np.nan_to_num(losses, nan=np.inf), rows.fold >= 0
    if not labels.metric.steers or not scored.any() or not np.isfinite(scores := outputs()).all():
        return int(np.argmin(losses))
    if labels.metric is METRICS["auc"]:  # Each fold's fit has its own intercept, which must not rank rows.
        for number in np.unique(folds := rows.fold[scored]):
            scores[folds == number] -= scores[folds == number].mean(axis=0)
    errors = labels.errors(scores, labels.unencode(rows.y[scored])).mean(axis=0)
    return int(np.lexsort((losses, np.nan_to_num(errors).astype(np.float32)))[0])
