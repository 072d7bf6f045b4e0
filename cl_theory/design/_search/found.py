"""What a search found."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._schedule.schedule import Schedule
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.design._search.plan import Ending
from cl_theory.design._search.trials import Seen

if TYPE_CHECKING:
    import xarray as xr

KINDS = {
    "ordered": "the searched schedule",
    "fixed": "its average mixture, held fixed",
    "target_only": "the target alone",
    "replay": "fine-tuning with replay",
    "equal": "equal shares",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Found:
    """The outcome of `search`. Printing it gives the findings and the shares, and `cl.compare` judges it.

    Attributes:
        curriculum: Its stages, which draw from all of the target's training rows.
        solver: The given solver, at the learning rate that was found.
        schedule: The same as plain data, for any trainer.
        shares: Each source's share of the rows, over `stage` and `source`, with the target last.
        kind: "ordered", or "fixed" if the order adds nothing. If a plain recipe did as well, its name:
            "target_only", "replay" or "equal".
        method: "gradients", "runs" if it searched over whole runs, or "recipes" if the budget allowed no
            more.
        cost: What it spent, in training runs.
        findings: What it found and why, in sentences.
        risks: The validation risk of each of the last candidates, by its kind. The search has adapted to
            those rows, so only `cl.compare` gives a figure to report.
        worth: How much the validation risk fell, on average during the search, for each unit of share that
            was moved to a source in a stage. None without gradients.
        history: Each run's validation risk over the `cost` so far, with the `kind` of run.
        init: The first weights that the search was given.

    Example:
        >>> def task(slope):
        ...     return cl.tasks.LinearRegression(jnp.full(2, slope))
        >>> solver = cl.Descent(optax.sgd, 4, batch_size=8, learning_rate=0.1)
        >>> found = cl.design.search([task(-1.0)], task(1.0), solver, stages=2, budget=3, n=50)
        >>> found.kind, found.shares.values.tolist()
        ('target_only', [[0.0, 1.0], [0.0, 1.0]])
    """

    curriculum: Curriculum
    solver: AnySolver
    schedule: Schedule
    shares: "xr.DataArray"
    kind: str
    method: str
    cost: float
    findings: list[str]
    risks: dict[str, float]
    worth: "xr.DataArray | None"
    history: "xr.DataArray"
    init: Params | None = None
    _sound_solver: AnySolver | None = None  # One whose gradients are known to be of use.

    def __repr__(self) -> str:
        return f"Found(kind={self.kind!r}, method={self.method!r}, cost={self.cost:g})"

    def __str__(self) -> str:
        table = self.shares.T.to_pandas().map("{:.0%}".format).rename(columns=lambda stage: stage + 1)
        return "\n".join([*self.findings, "", table.to_string()])

    def to_dict(self) -> dict[str, object]:
        """As plain JSON. A risk that is not finite is None."""

        def plain(values: object) -> object:
            array = np.asarray(values, float)
            return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]

        return {
            "sources": list(self.schedule.sources),
            "shares": self.shares.values.tolist(),
            "rate_factor": self.schedule.rate_factor,
            "mu": self.schedule.mu and list(self.schedule.mu),
            **{name: getattr(self, name) for name in ("kind", "method", "cost", "findings")},
            "risks": {name: plain(risk) for name, risk in self.risks.items()},
            "worth": None if self.worth is None else plain(self.worth),
        }


def findings(ending: Ending, history: Sequence[Seen], budget: float) -> list[str]:
    if ending.method == "recipes":
        found = [
            f"A budget of {budget:g} runs allows only the plain recipes. The best is "
            f"{KINDS[ending.chosen.name]}."
        ]
    else:
        how = (
            "by gradients through training" if ending.method == "gradients" else "over whole runs, by CMA-ES"
        )
        found = [*_against_recipes(ending), f"It spent {history[-1].cost:g} runs' worth, and searched {how}."]
    if ending.chosen.limited:
        found.insert(1, "That recipe is followed only as far as the limits allow.")
    if (failed := sum(not np.isfinite(each.risk) for each in history)) > len(history) / 4:
        found.append(f"{failed} of its {len(history)} runs had no finite loss. Try a lower learning rate.")
    if ending.fault:
        found.append(
            f"The gradients were of no use: {ending.fault}. Smooth activations, larger batches, a shorter "
            "run, and Adam with an eps_root all help."
        )
    return found


def _against_recipes(ending: Ending) -> list[str]:
    name, risks = ending.chosen.name, {kind: f"{risk:.4g}" for kind, risk in ending.risks.items()}
    if ending.errors is not None:
        own, other = ending.errors
        return [
            f"The search found nothing better than {KINDS[name]}, so it returns that. The sources lowered "
            f"the validation loss from {risks[name]} to {min(ending.risks.values()):.4g}, but not the error, "
            f"which went from {own:.4g} to {other:.4g}."
        ]
    recipe = min((kind for kind in risks if kind not in ("ordered", "fixed")), key=ending.risks.__getitem__)
    if name == recipe:
        searched = min(ending.risks.get(kind, np.inf) for kind in ("ordered", "fixed"))
        return [
            f"The search found nothing better than {KINDS[name]}, so it returns that. Its validation loss is "
            f"{risks[name]}, against {searched:.4g} for the searched schedule."
        ]
    found = [
        f"The {'schedule' if name == 'ordered' else 'mixture'} that was found has a validation loss of "
        f"{risks[name]}, against {risks[recipe]} for {KINDS[recipe]}, the best plain recipe."
    ]
    if name == "ordered":
        found.append(f"The order seems to matter: the same mixture held fixed has {risks['fixed']}.")
    elif "ordered" in risks:
        found.append(
            "The order adds nothing clear, so one mixture is held fixed. With an order the loss is "
            f"{risks['ordered']}."
        )
    return found
