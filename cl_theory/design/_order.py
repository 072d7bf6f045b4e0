"""The best order of tasks, and which to drop, by dynamic programming."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks

MAX_FREE_TASKS, MAX_ORDERED_TASKS = 20, 500


class Order(NamedTuple):
    """What `best_order` gives.

    Attributes:
        indices: The tasks to train on, ending with the target.
        bound: The bound after the last of them.

    Example:
        >>> indices, bound = cl.design.best_order([[0, 1], [9, 0]], first=[2, 8])
        >>> [("easy", "hard")[index] for index in indices], bound
        (['easy', 'hard'], 2.0)
    """

    indices: tuple[int, ...]
    bound: float


def best_order(
    costs: ArrayLike, first: ArrayLike, alpha: float = 0.5, *, drop: bool = True, in_order: bool = False
) -> Order:
    """The order that minimises a bound of the form: new = cost + α·old. The last task is the target.

    The search is exact, and runs on the host. It takes up to 20 tasks, or 500 with `in_order`.

    Args:
        costs: Entry [i, j] is what a step from task i to task j adds, such as 2rρ/√n. Infinity forbids it.
        first: The bound after each task, if it is trained first.
        alpha: How much of the bound is carried to the next stage.
        drop: Whether sources may be left out.
        in_order: Keep the given order, and choose only which sources to drop.

    Returns:
        An `Order`: the tasks' indices, and the bound that they reach.

    Example:
        >>> cl.design.best_order([[0, 9, 9], [9, 0, 1], [9, 9, 0]], first=[1, 2, 8])
        Order(indices=(1, 2), bound=2.0)
    """
    if checks.is_traced((costs, first, alpha)):
        raise ValueError("The search for an order runs on the host. Call best_order outside jit and vmap.")
    steps, starts = (
        np.asarray(checks.non_negative(*pair), float) for pair in (("costs", costs), ("first", first))
    )
    if starts.ndim != 1 or starts.size == 0 or steps.shape != (starts.size,) * 2:
        raise ValueError(
            f"costs has shape {steps.shape} and first {starts.shape}. For T tasks, pass (T, T) and (T,)."
        )
    check_search(starts.size, alpha, in_order)
    orders = best_of_each_length(steps, starts, float(alpha), in_order)
    best = min(orders, key=lambda order: order.bound) if drop else orders[-1]
    if best.bound == np.inf:
        raise ValueError(
            "Every order holds a step of infinite cost. Allow dropping, or raise alpha to shrink r."
        )
    return best


def check_search(tasks: int, alpha: float, in_order: bool) -> None:
    if checks.size("alpha", alpha) == 0:
        raise ValueError("With alpha = 0 only the last step matters. Use a positive alpha.")
    limit = MAX_ORDERED_TASKS if in_order else MAX_FREE_TASKS
    if tasks > limit:
        remedy = "Keep fewer" if in_order else "Keep fewer, or sort them yourself and pass in_order=True"
        raise ValueError(f"An exact search takes up to {limit} tasks, but there are {tasks}. {remedy}.")


def best_of_each_length(costs: np.ndarray, first: np.ndarray, alpha: float, in_order: bool) -> list[Order]:
    """The best order with no source, with one, and so on."""
    search = _along_path if in_order else _over_subsets
    return [Order((len(first) - 1,), float(first[-1])), *search(costs, first, alpha)]


def _along_path(costs: np.ndarray, first: np.ndarray, alpha: float) -> list[Order]:
    forward = np.where(np.tri(len(first), dtype=bool), np.inf, costs)
    values, parents, orders = first, [], []
    for _ in first[1:]:
        options = alpha * values[:, None] + forward
        values = options.min(axis=0)
        parents.append(options.argmin(axis=0))
        tasks = [len(first) - 1]
        for parent in reversed(parents):
            tasks.append(int(parent[tasks[-1]]))
        orders.append(Order(tuple(reversed(tasks)), float(values[-1])))
    return orders


def _over_subsets(costs: np.ndarray, first: np.ndarray, alpha: float) -> list[Order]:
    """values[subset, j] is the minimum bound after training on a subset of the sources, with j last."""
    sources = len(first) - 1
    subsets = np.arange(1 << sources)
    sizes = np.bitwise_count(subsets)
    values = np.full((len(subsets), sources), np.inf)
    values[1 << np.arange(sources), np.arange(sources)] = first[:-1]

    def options(before: np.ndarray | int, task: int) -> np.ndarray:
        return alpha * values[before] + costs[:-1, task]

    orders = []
    for size in range(1, sources + 1):
        layer = subsets[sizes == size]
        for task in range(sources if size > 1 else 0):
            holding = layer[layer >> task & 1 == 1]
            values[holding, task] = options(holding ^ 1 << task, task).min(axis=1)
        finals = options(layer, sources).min(axis=1)
        subset, tasks = int(layer[finals.argmin()]), [sources]
        for _ in range(size):
            tasks.append(int(options(subset, tasks[-1]).argmin()))
            subset ^= 1 << tasks[-1]
        orders.append(Order(tuple(reversed(tasks)), float(finals.min())))
    return orders
