"""The ways to use the stages. Each trains many draws together, and tunes on their training rows alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_theory._compare.batching import train_all
from cl_theory._compare.draws import LEAST_WIDTH, Alone, Draw, padded_width
from cl_theory._compare.features import Scaling, float_type
from cl_theory._compare.labels import Labels
from cl_theory._convex import hessian
from cl_theory._convex.folds import negative_log_likelihood
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory._curriculum.anchors import SCALES, Curvature, Rescaled, recency
from cl_theory._curriculum.curriculum import source_order
from cl_theory._solvers.tuning import LEAST_MU, RIDGES, Curved, Past, Plain, Rows, Tuned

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
}
DECAYS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.85, 1.0)
MAX_CURVATURE_SIZE = 1024
_RESCALED, _CURVATURE = Rescaled(SCALES, penalty=1.0), Curvature(DECAYS)
_MUS = 11


class Trained(NamedTuple):
    """An arm's result on one draw, with what tuning chose, and the fits of its stages if it has several.

    `scaling` is the arm's own, if it does not use the draw's.
    """

    fit: Tuned
    chosen: dict[str, float]
    stages: tuple[Tuned, ...] = ()
    scaling: Scaling | None = None


def curvature_size(labels: Labels, width: int) -> int | None:
    """The side of the matrix that the curvature arm keeps, or None if there is no such arm."""
    loss = get_loss(labels.loss)
    if not isinstance(loss, SmoothLoss):
        return None
    side, padded = (
        hessian.size(loss, (d, labels.outputs)) for d in (max(width, LEAST_WIDTH), padded_width(width))
    )
    return padded if side <= MAX_CURVATURE_SIZE else None


def keeps_rows(labels: Labels, side: int, rows: int) -> bool:
    """Whether a study's curvature arm is quicker with the earlier rows than with their Hessian."""
    return labels.loss != "squared" and rows <= 4 * side


def rows_trained(arm: str, sizes: Sequence[int]) -> int:
    """About how many rows an arm trains on for one draw, counted once for each job."""
    *sources, target = sizes
    whole, reordered = sum(sizes), sum(sizes) * bool(sources[1:])
    some = {"rescaled": len(SCALES) * target, "target_only": target, "recency_pooled": len(DECAYS) * whole}
    return (some | {"reversed": reordered, "shuffled": reordered, "sources_only": 0, "constant": 0}).get(
        arm, whole
    )


def mu_grid(rows: Rows) -> np.ndarray:
    """From 100 down to 0.001, and further for a large stage, where even that would bias the fit."""
    least = np.clip(0.1 / rows.weights.sum(), LEAST_MU, 1e-3)
    return np.geomspace(100, least, _MUS, dtype=float_type())


class Trainer:
    """Has a method for each of `ARMS`, which gives one result a draw.

    `start` is a model to go on from. Otherwise an arm starts from the best constant for its first rows.
    A start at zero would let any source help, merely by knowing the labels' offset or their base rate.
    """

    def __init__(
        self,
        draws: Sequence[Draw],
        start: Tuned | None = None,
        alone: bool = False,
        advance: Callable[[float], None] = lambda rows: None,
    ) -> None:
        self.draws, self.start, self.alone, labels = draws, start, alone, draws[0].labels
        self.train = functools.partial(train_all, get_loss(labels.loss), alone=alone, advance=advance)
        self.zero = np.zeros_like(draws[0].constant)
        self.labels, self.sources = labels, len(draws[0].stages) - 1
        self._chains: dict[tuple[int, tuple[int, ...]], tuple[Tuned, ...]] = {}

    def curriculum(self) -> list[Trained]:
        return self._in_order(lambda draw: range(self.sources + 1))

    def sources_only(self) -> list[Trained]:
        return self._in_order(lambda draw: range(self.sources))

    def reversed(self) -> list[Trained]:
        return self._in_order(lambda draw: source_order(self.sources))

    def shuffled(self) -> list[Trained]:
        return self._in_order(lambda draw: draw.shuffled)

    def target_only(self) -> list[Trained]:
        return self._alone([draw.target for draw in self.draws])

    def rescaled(self) -> list[Trained]:
        """In the target's own scaling, so that an anchor scaled to nothing is `target_only` itself."""
        fits = [trained.fit for trained in self.sources_only()] if self.sources else [self.start]
        anchors = [
            fit and fit._replace(params=draw.scaling.translate(fit.params, draw.target.scaling))
            for draw, fit in zip(self.draws, fits, strict=True)
        ]
        rivals = self._each(SCALES, lambda i, c: self._job(self.draws[i].target.rows, anchors[i], c))
        picks = [_RESCALED._best(self._surprise(*pair)) for pair in zip(self.draws, rivals, strict=True)]
        return [
            _with_mu(fits[pick], scale=SCALES[pick])._replace(scaling=draw.target.scaling)
            for draw, fits, pick in zip(self.draws, rivals, picks, strict=True)
        ]

    def pooled(self) -> list[Trained]:
        return [_with_mu(fit) for fit in self.train([self._job(draw.pooled) for draw in self.draws])]

    def recency_pooled(self) -> list[Trained]:
        rivals = self._each(DECAYS, lambda i, decay: self._job(aged(self.draws[i], decay)))
        return [self._blend(*pair) for pair in zip(self.draws, rivals, strict=True)]

    def all_on_target(self) -> list[Trained]:
        return self._alone([draw.whole_budget for draw in self.draws if draw.whole_budget is not None])

    def constant(self) -> list[Trained]:
        return [Trained(Tuned(draw.constant, np.nan, np.inf, True), {}) for draw in self.draws]

    def curvature(self) -> list[Trained]:
        """Every pair of a ridge and a decay runs through all the stages, and the target's rows judge it."""
        ridges, decays = (grid.ravel().astype(float_type()) for grid in np.meshgrid(RIDGES, DECAYS))
        side = hessian.size(get_loss(self.labels.loss), self.zero.shape)
        by_rows = (
            self.start is None
            and not self.alone
            and keeps_rows(self.labels, side, len(self.draws[0].pooled.x))
        )

        def each(array: Any) -> np.ndarray:
            return np.broadcast_to(array, (len(ridges), *np.shape(array)))

        def nothing(draw: Draw) -> Any:
            if not by_rows:
                return each(np.zeros((side, side), float_type()))
            none = np.zeros((len(draw.pooled.x), self.labels.outputs), float_type())
            return Past(draw.pooled.x, each(none[:, 0]), each(none))

        fits = [Tuned(each(self.start.params if self.start else self.zero), 0, 0, True)] * len(self.draws)
        pasts = [each(self.start.curvature) if self.start else nothing(draw) for draw in self.draws]
        for position in range(self.sources + 1):
            # The first stage has nothing to keep, which a decay of zero says.
            kept, jobs = decays * (position > 0 or self.start is not None), []
            for draw, fit, past in zip(self.draws, fits, pasts, strict=True):
                rows = draw.stages[position]
                rows = rows if position == self.sources else rows._replace(fold=np.full_like(rows.fold, -1))
                jobs.append(Curved(rows, fit.params, self._fresh(rows), ridges, kept, past))
            fits = self.train(jobs)
            pasts = [
                _remembered(job, fit, draw, position)
                for job, fit, draw in zip(jobs, fits, self.draws, strict=True)
            ]

        def best_ridges(fits: Tuned) -> list[Tuned]:
            groups = np.arange(len(ridges)).reshape(len(DECAYS), -1)
            fields = fits[:-1] if by_rows else fits
            return [Tuned(*(leaf[group[_least(fits.score[group])]] for leaf in fields)) for group in groups]

        return [self._blend(draw, best_ridges(fit)) for draw, fit in zip(self.draws, fits, strict=True)]

    def _blend(self, draw: Draw, fits: Sequence[Tuned]) -> Trained:
        """Average the fits for each of `DECAYS`, as `Curvature` does."""
        shares = _CURVATURE._shares(self._surprise(draw, fits))
        used = [(share, fit) for share, fit in zip(shares, fits, strict=True) if share > 1e-6]

        def mean(name: str) -> np.ndarray:
            return np.asarray(sum(share * getattr(fit, name) for share, fit in used), float_type())

        best = fits[int(shares.argmax())]
        blend = best._replace(params=mean("params"), converged=all(fit.converged for _, fit in used))
        blend = blend if best.curvature is None else blend._replace(curvature=mean("curvature"))
        return _with_mu(blend, decay=float(shares @ DECAYS))

    def _surprise(self, draw: Draw, fits: Sequence[Tuned]) -> np.ndarray:
        """Each fit's negative log likelihood on the target's rows when held out, up to a constant."""
        scores, rows = np.array([float(fit.score) for fit in fits]), draw.stages[-1].weights.sum()
        return negative_log_likelihood(get_loss(self.labels.loss), scores, rows, self.labels.outputs)

    def _alone(self, parts: Sequence[Alone]) -> list[Trained]:
        fits = self.train([self._job(part.rows) for part in parts])
        return [_with_mu(fit)._replace(scaling=part.scaling) for part, fit in zip(parts, fits, strict=True)]

    def _job(self, rows: Rows, previous: Tuned | None = None, scale: float = 1.0) -> Plain:
        anchor, kept = (
            (self.zero, 0.0) if previous is None else (previous.params * self._number(scale), scale)
        )
        return Plain(rows, anchor, self._fresh(rows, 1 - kept), mu_grid(rows))

    def _fresh(self, rows: Rows, share: float = 1.0) -> np.ndarray:
        return self._number(share and share * self.labels.trust_in_constant(rows.y, rows.weights))

    def _number(self, value: float) -> np.ndarray:
        return np.asarray(value, float_type())

    def _in_order(self, order: Callable[[Draw], Sequence[int]]) -> list[Trained]:
        """Train through these stages. Arms that begin with the same ones share that work."""
        orders = [tuple(order(draw)) for draw in self.draws]
        for length in range(1, len(orders[0]) + 1):
            wanted = [(i, o[:length]) for i, o in enumerate(orders) if (i, o[:length]) not in self._chains]
            before = [self._chains.get((i, stages[:-1]), ()) for i, stages in wanted]
            jobs = [
                self._job(self.draws[i].stages[stages[-1]], fits[-1] if fits else self.start)
                for (i, stages), fits in zip(wanted, before, strict=True)
            ]
            for key, fits, fit in zip(wanted, before, self.train(jobs), strict=True):
                self._chains[key] = (*fits, fit)
        chains = [self._chains[key] for key in enumerate(orders)]
        return [_with_mu(fits[-1])._replace(stages=fits) for fits in chains]

    def _each(self, values: Sequence[float], job: Callable[[int, float], Plain]) -> list[list[Tuned]]:
        """For each draw, a fit for each value."""
        fits = self.train([job(i, value) for i in range(len(self.draws)) for value in values])
        return [fits[start : start + len(values)] for start in range(0, len(fits), len(values))]


def _remembered(job: Curved, fit: Tuned, draw: Draw, position: int) -> Any:
    """The curvature that a stage passes on."""
    if not isinstance(job.curvature, Past):
        return fit.curvature
    own = np.flatnonzero((draw.ages == len(draw.stages) - 1 - position) & (draw.pooled.weights > 0))
    weights, curvature = job.decay[:, None] * job.curvature.weights, np.array(job.curvature.curvature)
    weights[:, own], curvature[:, own] = 1, fit.curvature[:, : len(own)]
    return Past(job.curvature.x, weights, curvature)


def aged(draw: Draw, decay: float) -> Rows:
    """All the rows, weighted by decay^age, and scored on the target's alone."""
    weights = (draw.pooled.weights * recency(decay, draw.ages)).astype(float_type())
    return draw.pooled._replace(weights=weights, fold=np.where(draw.ages == 0, draw.pooled.fold, -1))


def _with_mu(fit: Tuned, **chosen: float) -> Trained:
    return Trained(fit, {**chosen, "mu": float(fit.mu)})


def _least(scores: Any) -> int:
    return int(np.argmin(np.nan_to_num(scores, nan=np.inf)))
