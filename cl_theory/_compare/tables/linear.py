"""The arms of a linear model, each solved to a certified gap."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.curricula.arms import Variant
from cl_theory._compare.data.draws import MIN_WIDTH, Draw, padded_width
from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.tables import arms
from cl_theory._compare.tables.arms import Arm, Leg
from cl_theory._compare.tables.fits import Fitted, Trained, weighted
from cl_theory._convex import hessian
from cl_theory._convex.folds import negative_log_likelihood
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory._core.numerics import at_index
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._solvers.batched import solve_all
from cl_theory._solvers.tuning import MIN_MU, RIDGES, Curved, Job, Past, Plain, Rows
from cl_theory.tasks import LinearRegression

DECAYS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.85, 1.0)
MAX_CURVATURE_SIZE = 1024
_CURVATURE, _MUS = Curvature(DECAYS), 11


class Request(NamedTuple):
    """Rows to fit, anchored at `scale` times `previous`."""

    draw: Draw
    rows: Rows
    previous: Fitted | None = None
    scale: float = 1.0


class Carried(NamedTuple):
    """What the curvature anchor passes on: a fit and the earlier curvature for each ridge and decay."""

    fit: Fitted
    past: np.ndarray | Past


def curvature_size(labels: Labels, width: int) -> int | None:
    """The side of the matrix that the curvature arm keeps, or None if there is no such arm."""
    loss = get_loss(labels.loss)
    if not isinstance(loss, SmoothLoss):
        return None
    side, padded = (
        hessian.size(loss, (d, labels.outputs)) for d in (max(width, MIN_WIDTH), padded_width(width))
    )
    return padded if side <= MAX_CURVATURE_SIZE else None


def keeps_rows(labels: Labels, side: int, rows: int) -> bool:
    """Whether a study's curvature arm is quicker with the earlier rows than with their Hessian."""
    return labels.loss != "squared" and rows <= 4 * side


def mu_grid(rows: Rows) -> np.ndarray:
    """From 100 down to 0.001, and further for a large stage, where even that would bias the fit."""
    return _down_to(np.clip(0.1 / rows.weights.sum(), MIN_MU, 1e-3)).astype(float_type())


@functools.lru_cache(256)  # A study asks for the same few grids thousands of times.
def _down_to(smallest: float) -> np.ndarray:
    return np.geomspace(100, smallest, _MUS)


@functools.lru_cache(256)
def _variants(arm: Arm, stages: int, order: tuple[int, ...]) -> list[Variant]:
    """No control depends on a linear model's loss or its size."""
    return arms.variants(arm, arms.as_curriculum(LinearRegression(np.zeros(1)), stages), order, DECAYS)


@dataclasses.dataclass(eq=False)
class Linear:
    """A `Learner` that hands a stage of all the draws at once to the exact solver.

    Each fit is validated by its loss within one compiled program, as independent rows allow.
    """

    draws: Sequence[Draw]
    stages: int
    start: Fitted | None = None
    advance: Callable[[float], None] = lambda rows: None
    alone: bool = False

    def __post_init__(self) -> None:
        self.labels, self.sources = self.draws[0].labels, self.stages - 1
        self._chains: dict[Hashable, tuple[Fitted, ...]] = {}

    def train(self, arm: Arm) -> list[Trained]:
        orders = (tuple(draw.shuffled) if arm == "shuffled" else () for draw in self.draws)
        variants = [_variants(arm, self.stages, order) for order in orders]
        first = variants[0][0].curriculum
        if isinstance(anchor := first.stages[-1].anchor, Curvature):
            return self._curvature()
        if isinstance(anchor, Rescaled):
            return self._rescaled(anchor)
        if arms.is_target_alone(first):
            return self._target_alone(arm == "all_on_target")
        if len(variants[0]) > 1:
            pools = [arms.legs(each.curriculum)[0] for each in variants[0]]
            rivals = self._each(
                len(pools), lambda i, k: Request(self.draws[i], _rows(self.draws[i], pools[k]))
            )
            return [self._blend(*pair) for pair in zip(self.draws, rivals, strict=True)]
        chains = self._in_order([arms.legs(own[0].curriculum) for own in variants])
        return [_trained(fits[-1])._replace(stages=fits) for fits in chains]

    def fit(self, requests: Sequence[Request]) -> list[Fitted]:
        return self._solve([self._job(request) for request in requests])

    def _in_order(self, routes: Sequence[tuple[Leg, ...]]) -> list[tuple[Fitted, ...]]:
        """Each draw's fits along its own legs. Arms that begin with the same ones share that work."""
        for length in range(1, len(routes[0]) + 1):
            wanted = [key for i, legs in enumerate(routes) if (key := (i, legs[:length])) not in self._chains]
            before = [self._chains.get((i, legs[:-1]), ()) for i, legs in wanted]
            requests = [
                Request(self.draws[i], _rows(self.draws[i], legs[-1]), fits[-1] if fits else self.start)
                for (i, legs), fits in zip(wanted, before, strict=True)
            ]
            for key, fits, fit in zip(wanted, before, self.fit(requests), strict=True):
                self._chains[key] = (*fits, fit)
        return [self._chains[key] for key in enumerate(routes)]

    def _target_alone(self, whole_budget: bool) -> list[Trained]:
        parts = [(whole_budget and draw.whole_budget) or draw.target for draw in self.draws]
        fits = self.fit([Request(d, p.rows, self.start) for d, p in zip(self.draws, parts, strict=True)])
        return [_trained(fit)._replace(scaling=part.scaling) for part, fit in zip(parts, fits, strict=True)]

    def _rescaled(self, anchor: Rescaled) -> list[Trained]:
        """In the target's own scaling, so that an anchor scaled to nothing is `target_only` itself."""
        fits = [trained.fit for trained in self.train("sources_only")] if self.sources else [self.start]
        anchors = [fit and _translated(fit, draw) for draw, fit in zip(self.draws, fits, strict=True)]
        scales = np.asarray(anchor.scales).tolist()
        rivals = self._each(
            len(scales),
            lambda i, k: Request(self.draws[i], self.draws[i].target.rows, anchors[i], scales[k]),
        )
        picks = [anchor._best(self._nll(*pair)) for pair in zip(self.draws, rivals, strict=True)]
        return [
            _trained(fits[pick], scale=scales[pick])._replace(scaling=draw.target.scaling)
            for draw, fits, pick in zip(self.draws, rivals, picks, strict=True)
        ]

    def _curvature(self) -> list[Trained]:
        """Every pair of a ridge and a decay runs through all the stages, and the target's rows judge it."""
        carried = self._through_sources(lambda rows: rows)
        carried = self._curved_stage(self.sources, [draw.stages[-1] for draw in self.draws], carried)
        return [
            self._blend_decays(draw, last, functools.partial(_least_loss, last.fit.score))
            for draw, last in zip(self.draws, carried, strict=True)
        ]

    def _through_sources(self, kept: Callable[[Rows], Rows]) -> list[Carried]:
        carried = [self._before_any(draw) for draw in self.draws]
        for position in range(self.sources):
            stages = [unvalidated(kept(draw.stages[position])) for draw in self.draws]
            carried = self._curved_stage(position, stages, carried)
        return carried

    def _before_any(self, draw: Draw) -> Carried:
        def each(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (len(RIDGES) * len(DECAYS), *np.shape(array)))

        if self.start is not None:
            assert self.start.curvature is not None
            return Carried(Fitted.given(each(self.start.params)), each(self.start.curvature))
        fit = Fitted.given(each(np.zeros_like(draw.constant)))
        side = hessian.size(get_loss(self.labels.loss), draw.constant.shape)
        if self.alone or not keeps_rows(self.labels, side, len(draw.pooled.x)):
            return Carried(fit, each(np.zeros((side, side), float_type())))
        none = np.zeros((len(draw.pooled.x), self.labels.outputs), float_type())
        return Carried(fit, Past(draw.pooled.x, each(none[:, 0]), each(none)))

    def _curved_stage(
        self, position: int, stages: Sequence[Rows], before: Sequence[Carried]
    ) -> list[Carried]:
        ridges, decays = (grid.ravel().astype(float_type()) for grid in np.meshgrid(RIDGES, DECAYS))
        # The first stage has nothing to keep, which a decay of zero says.
        kept = decays * (position > 0 or self.start is not None)
        jobs = [
            Curved(rows, last.fit.params, self._own_share(rows), ridges, kept, last.past)
            for rows, last in zip(stages, before, strict=True)
        ]
        return [
            Carried(fit, _remembered(job, fit, draw, position))
            for job, fit, draw in zip(jobs, self._solve(jobs), self.draws, strict=True)
        ]

    def _blend_decays(self, draw: Draw, last: Carried, best: Callable[[np.ndarray], int]) -> Trained:
        """`best` picks one of some candidates, which are a decay's ridges."""
        fits = last.fit._replace(curvature=None) if isinstance(last.past, Past) else last.fit
        groups = np.arange(len(RIDGES) * len(DECAYS)).reshape(len(DECAYS), -1)
        return self._blend(draw, [at_index(fits, i) for i in (g[best(g)] for g in groups)])

    def _blend(self, draw: Draw, fits: Sequence[Fitted]) -> Trained:
        """Average the fits for each of `DECAYS`, as `Curvature` does."""
        shares = _CURVATURE._shares(self._nll(draw, fits))
        used = [(share, fit) for share, fit in zip(shares, fits, strict=True) if share > 1e-6]

        def mean(name: str) -> np.ndarray:
            return np.asarray(sum(share * getattr(fit, name) for share, fit in used), float_type())

        best = fits[int(shares.argmax())]
        blend = best._replace(
            params=mean("params"), converged=np.asarray(all(fit.converged for _, fit in used))
        )
        blend = blend if best.curvature is None else blend._replace(curvature=mean("curvature"))
        return _trained(blend, decay=float(shares @ DECAYS))

    def _nll(self, draw: Draw, fits: Sequence[Fitted]) -> np.ndarray:
        """Each fit's negative log likelihood on the target's rows when held out, up to a constant."""
        scores, rows = np.array([float(fit.score) for fit in fits]), draw.stages[-1].weights.sum()
        return negative_log_likelihood(get_loss(self.labels.loss), scores, rows, self.labels.outputs)

    def _solve(self, jobs: Sequence[Job]) -> list[Fitted]:
        return [Fitted(*fit) for fit in solve_all(get_loss(self.labels.loss), jobs, self.alone, self.advance)]

    def _job(self, request: Request) -> Plain:
        draw, rows, previous, scale = request
        if previous is None:
            return Plain(rows, np.zeros_like(draw.constant), self._own_share(rows), mu_grid(rows))
        anchor = previous.params * np.asarray(scale, float_type())
        return Plain(rows, anchor, self._own_share(rows, 1 - scale), mu_grid(rows))

    def _own_share(self, rows: Rows, share: float = 1.0) -> np.ndarray:
        return np.asarray(share and share * self.labels.trust_in_constant(rows.y, rows.weights), float_type())

    def _each(self, count: int, request: Callable[[int, int], Request]) -> list[list[Fitted]]:
        """For each draw, so many fits."""
        fits = self.fit([request(i, k) for i in range(len(self.draws)) for k in range(count)])
        return [fits[start : start + count] for start in range(0, len(fits), count)]


def _rows(draw: Draw, leg: Leg) -> Rows:
    if len(leg.positions) == 1:
        return draw.stages[leg.positions[0]]
    return draw.pooled if leg.factors is None else weighted(draw, leg.factors)


def _trained(fit: Fitted, **chosen: float) -> Trained:
    return Trained(fit, {**chosen, "mu": float(fit.mu)})


def unvalidated(rows: Rows) -> Rows:
    return rows._replace(fold=np.full_like(rows.fold, -1))


def _translated(fit: Fitted, draw: Draw) -> Fitted:
    def moved(params: np.ndarray) -> np.ndarray:
        return draw.scaling.translate(params, draw.target.scaling)

    return fit._replace(params=moved(fit.params), by_fold=fit.by_fold and list(map(moved, fit.by_fold)))


def _remembered(job: Curved, fit: Fitted, draw: Draw, position: int) -> np.ndarray | Past:
    """The curvature that a stage passes on."""
    assert fit.curvature is not None
    if not isinstance(job.curvature, Past):
        return fit.curvature
    own = np.flatnonzero((draw.ages == len(draw.stages) - 1 - position) & (draw.pooled.weights > 0))
    weights, curvature = job.decay[:, None] * job.curvature.weights, np.array(job.curvature.curvature)
    weights[:, own], curvature[:, own] = job.rows.weights[: len(own)], fit.curvature[:, : len(own)]
    return Past(job.curvature.x, weights, curvature)


def _least_loss(scores: np.ndarray, group: np.ndarray) -> int:
    return int(np.argmin(np.nan_to_num(scores[group], nan=np.inf)))
