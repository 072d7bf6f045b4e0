"""From a set of tasks and a budget to a curriculum: the theory proposes, and pilot runs decide."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.parameters import is_array
from cl_theory._core.programs import program
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.stage import Stage
from cl_theory.design._allocation import allocate, check_prices
from cl_theory.design._order import best_of_each_length, check_search
from cl_theory.design._pilot import input_square, pilot_sweep, tune_each
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import innermost
from cl_theory.tasks._shapes import common_params
from cl_theory.transfer._landscapes import check_convex, landscape
from cl_theory.transfer._pointwise import excess_risks, root_mean_square

Score = Literal["loss", "radius"]
_PILOT_MODELS = 8


def source_scores(
    sources: Sequence[Task], target: Task, n: int, *, by: Score = "loss", alpha: float = 0.5
) -> np.ndarray:
    """How far each source is from the target, as pilot models that are trained on the source find it.

    Args:
        sources: Tasks with a linear model.
        target: The task to reach. A `Dataset`'s test rows are not used.
        n: The examples for each pilot model.
        by: "loss" gives the models' mean excess risk on the target, and "radius" the root mean square of r.
            The loss ranks better when the target has few labels.
        alpha: The α of the (r, α) condition, for "radius".

    Returns:
        One score for each source. Lower is better.

    Example:
        >>> far, near, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (-1.0, 0.9, 1.0))
        >>> print(cl.design.source_scores([far, near], target, n=30).argmin())
        1
    """
    tasks = _check_tasks(sources, target, by)
    alpha = float(checks.size("alpha", alpha))
    sizes = np.minimum(checks.whole("n", n, 1), _limits(tasks[:-1])).astype(int)
    return _distances(tasks[:-1], _pilot_models(tasks[:-1], sizes), [target], by, alpha)[:, 0]


def curriculum(
    sources: Sequence[Task],
    target: Task,
    total: float,
    *,
    prices: ArrayLike | None = None,
    by: Score = "loss",
    alpha: float = 0.5,
    in_order: bool = False,
    seeds: int = 64,
) -> Curriculum:
    """Choose which sources to use, their order, their numbers of examples and their values of μ.

    Pilot models give a cost c for each step between two tasks. For each number of sources, dynamic
    programming finds the order with the minimum unrolled bound, Σ α^(T − t)·c/√n, at its best split of the
    budget. The bound is blind to how noisy a task is, so each order is tried with that split and with an
    even one, and `choose_mu`'s pilot runs pick the winner. Their examples are not charged to the budget.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). The search
    is ours.

    Args:
        sources: Up to 19 tasks, or more with `in_order`.
        target: The last task. A `Dataset`'s test rows are not used.
        total: The total price of the curriculum's examples.
        prices: The price of an example of each source, and then of the target. None is 1 for all.
        by: "loss" takes for c the root of a pilot model's excess risk on the next task, and "radius" takes
            r times the size of that task's inputs.
        alpha: The α of the bound.
        in_order: Keep the sources' order, and choose only which to drop.
        seeds: Pilot runs for each candidate.

    Returns:
        A `Curriculum` that ends with the target and costs at most `total`.

    Example:
        >>> far, near, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (-1.0, 0.9, 1.0))
        >>> chosen = cl.design.curriculum([near], target, total=30, seeds=8)
        >>> print(chosen.stages[-1].task.optimum, sum(stage.n for stage in chosen))
        [1. 0.] 30
    """
    tasks = _check_tasks(sources, target, by)
    check_search(len(tasks), alpha, in_order)
    checks.whole("seeds", seeds, 1, 1_000_000)
    price = np.ones(len(tasks)) if prices is None else check_prices(prices, len(tasks))
    total, limits = float(checks.size("total", total)), _limits(tasks)
    if total < price[-1]:
        raise ValueError(
            f"A budget of {total:g} buys no example of the target, which costs {price[-1]:g}. Raise it."
        )

    sizes = np.clip(total / min(len(tasks), 4) // price, 1, limits).astype(int)
    models = _pilot_models(tasks, sizes)
    steps = _distances(tasks, models, tasks, by, alpha)
    first = np.array([_distances([task], 0 * models[:1], [task], by, alpha)[0, 0] for task in tasks])
    if by == "loss":
        steps, first = np.sqrt(steps), np.sqrt(first)
    else:
        input_sizes = np.sqrt([input_square(task) for task in tasks])
        steps, first = steps * input_sizes, first * input_sizes

    # At the best split, the bound is (Σ (α^(T − t)·c)^⅔ · price^⅓)^(3/2) / √total, a sum of the same form.
    orders = best_of_each_length(
        np.cbrt(steps**2 * price), np.cbrt(first**2 * price), alpha ** (2 / 3), in_order
    )
    splits: set[tuple[tuple[int, ...], tuple[int, ...]]] = {
        ((len(tasks) - 1,), (int(min(total // price[-1], limits[-1])),))
    }
    for order in orders[1:]:
        chosen = list(order.indices)
        if order.bound < np.inf and price[chosen].sum() <= total:
            bound = (
                np.append(first[chosen[0]], steps[chosen[:-1], chosen[1:]])
                * alpha ** np.arange(len(chosen))[::-1]
            )
            for coefficients in (bound, price[chosen] ** -0.5):  # The second spends alike on every stage.
                n = allocate(coefficients, total, prices=price[chosen], limits=limits[chosen])
                splits.add((order.indices, tuple(n.tolist())))

    candidates = [
        Curriculum(Stage(tasks[i], n) for i, n in zip(*split, strict=True)) for split in sorted(splits)
    ]
    tuned, risks = tune_each(candidates, None, seeds)
    return tuned[risks.argmin()]


def _check_tasks(sources: Sequence[Task], target: Task, by: str) -> list[Task]:
    if by not in ("loss", "radius"):
        raise ValueError(f"Unknown score {by!r}. Use by='loss' or by='radius'.")
    if not isinstance(sources, Sequence) or not sources:
        raise ValueError("sources must be a list of at least one task. For the target alone, use choose_mu.")
    tasks = [*sources, target]
    plain = all(innermost(task) is task or not isinstance(innermost(task), Dataset) for task in tasks)
    if not is_array(common_params(tasks)) or not plain:
        raise ValueError(
            "The search cannot score a network, or an attack on a Dataset. Build the stages with ramp or "
            "paced, and tune them with choose_mu."
        )
    if by == "radius":
        check_convex(*tasks)
    return tasks


def _limits(tasks: Sequence[Task]) -> np.ndarray:
    return np.array([task.rows if isinstance(task, Dataset) else np.inf for task in tasks], float)


def _pilot_models(tasks: Sequence[Task], sizes: np.ndarray) -> np.ndarray:
    """A few models for each task, at μ = E‖x‖²/n, which does not depend on the features' units."""

    def build(index: int) -> Curriculum:
        task, n = tasks[index], int(sizes[index])
        return Curriculum([Stage(task, n, input_square(task) * common_params([task]).shape[0] / n)])

    return pilot_sweep(build, {"index": range(len(tasks))}, _PILOT_MODELS, keep_params=True)["params"].values[
        :, :, 0
    ]


def _distances(
    sources: Sequence[Task], models: np.ndarray, targets: Sequence[Task], by: str, alpha: float
) -> np.ndarray:
    """Entry [i, j] is the score of source i's models on target j."""
    if by == "radius":
        starts, ends = [landscape(task) for task in sources], [landscape(task) for task in targets]
        share = jnp.asarray(alpha, models.dtype)
        pairs = [
            [root_mean_square(a, b, ws, share) for b in ends] for a, ws in zip(starts, models, strict=True)
        ]
        # Where no witness is certified, the lower end is the only figure there is.
        return np.array([[r.upper if np.isfinite(r.upper) else r.lower for r in row] for row in pairs], float)

    flat = models.reshape(-1, *models.shape[2:])
    columns: list[Any] = []
    for task in targets:
        scores = (
            excess_risks(landscape(task), flat) if isinstance(task, Dataset) else _exact_excess(task, flat)
        )
        columns.append(np.asarray(scores, float).reshape(len(models), -1).mean(axis=1))
    return np.maximum(np.column_stack(columns), 0)


@program
def _exact_excess(task: Task, ws: jax.Array) -> jax.Array:
    score = jax.vmap(task.evaluate)(ws)
    return jnp.where(jnp.isnan(score.excess_risk), score.risk, score.excess_risk)
