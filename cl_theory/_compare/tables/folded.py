"""A linear model validated fold by fold from the host: for groups, for time, and for tuning by a metric."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.tables.fits import Fitted, Trained, in_fold
from cl_theory._compare.tables.linear import Carried, Linear, Request, mu_grid, unvalidated
from cl_theory._core.holdout import FOLDS
from cl_theory._core.losses import get_loss
from cl_theory._solvers.tuning import Path, Rows, fold_scores


@dataclasses.dataclass(eq=False)
class FoldedLinear(Linear):
    """With `grouped`, a fold's groups are also left out of the anchor that is validated on them."""

    grouped: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        advance = self.advance
        self.advance = lambda rows: advance(rows / FOLDS)

    def fit(self, requests: Sequence[Request]) -> list[Fitted]:
        paths = self._solve([self._path(each, number) for each in requests for number in range(FOLDS + 1)])
        fits = []
        for index, request in enumerate(requests):
            *folds, whole = paths[index * (FOLDS + 1) :][: FOLDS + 1]
            params = np.stack([fold.params for fold in folds])
            losses = self._losses(request.rows, params)
            best = self._best(request.draw, request.rows, losses, params)
            by_fold = list(params[:, best].copy()) if self.grouped else None
            chosen = whole.params[best].copy(), losses[best], whole.mu[best], whole.converged[best]
            fits.append(Fitted(*chosen, by_fold=by_fold))
        return fits

    def _curvature(self) -> list[Trained]:
        def target(number: int) -> list[Carried]:
            kept = functools.partial(self._kept, number=number)
            before = self._through_sources(kept) if self.grouped and number < FOLDS else sources
            return self._curved_stage(
                self.sources, [unvalidated(kept(d.stages[-1])) for d in self.draws], before
            )

        sources, results = self._through_sources(lambda rows: rows), []
        folds = np.array([[each.fit.params for each in target(number)] for number in range(FOLDS)])
        for draw, params, last in zip(self.draws, folds.swapaxes(0, 1), target(FOLDS), strict=True):
            losses = self._losses(draw.stages[-1], params)

            def best(
                group: np.ndarray, draw: Draw = draw, losses: np.ndarray = losses, params: np.ndarray = params
            ) -> int:
                return self._best(draw, draw.stages[-1], losses[group], params[:, group])

            results.append(self._blend_decays(draw, last._replace(fit=last.fit._replace(score=losses)), best))
        return results

    def _path(self, request: Request, number: int) -> Path:
        """The fits without one fold, or for the number `FOLDS`, with all."""
        previous = request.previous
        if previous is not None and previous.by_fold and number < FOLDS:
            previous = previous._replace(params=previous.by_fold[number])
        job = self._job(request._replace(rows=self._kept(request.rows, number), previous=previous))
        return Path(*job._replace(mus=mu_grid(request.rows)))

    def _kept(self, rows: Rows, number: int) -> Rows:
        weights = rows.weights * ~(in_fold(rows.fold, number) if self.grouped else rows.fold == number)
        return rows._replace(weights=weights) if weights.any() else rows  # A stage may lie within one fold.

    def _losses(self, rows: Rows, params: np.ndarray) -> np.ndarray:
        return np.asarray(fold_scores(get_loss(self.labels.loss), rows, params))

    def _best(self, draw: Draw, rows: Rows, losses: np.ndarray, params: np.ndarray) -> int:
        def held_out() -> np.ndarray:
            outputs = np.empty((len(rows.x), params.shape[1], params.shape[3]))
            for number, fits in enumerate(params):
                outputs[rows.fold == number] = np.tensordot(rows.x[rows.fold == number], fits, (1, 1))
            return outputs[rows.fold >= 0]

        return _best_candidate(draw.labels, rows, losses, held_out)


def _best_candidate(labels: Labels, rows: Rows, losses: np.ndarray, outputs: Callable[[], np.ndarray]) -> int:
    """By the metric, with the loss to break ties. `outputs` gives the scored rows', held out."""
    losses, scored = np.nan_to_num(losses, nan=np.inf), rows.fold >= 0
    if not labels.metric.steers or not scored.any() or not np.isfinite(scores := outputs()).all():
        return int(np.argmin(losses))
    if labels.metric is METRICS["auc"]:  # Each fold's fit has its own intercept, which must not rank rows.
        for number in np.unique(folds := rows.fold[scored]):
            scores[folds == number] -= scores[folds == number].mean(axis=0)
    errors = labels.errors(scores, labels.unencode(rows.y[scored])).mean(axis=0)
    return int(np.lexsort((losses, np.nan_to_num(errors).astype(np.float32)))[0])
