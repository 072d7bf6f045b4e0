"""Splitting a budget of examples over stages."""

from types import ModuleType

import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks, loops
from cl_theory._core.bracket import bisect
from cl_theory.bounds._assumptions import array_module

MAX_STAGES, MAX_TOTAL = 10_000, 10**12
_MAX_PARTIAL_SPLITS = 1_000_000


def allocate(
    coefficients: ArrayLike,
    total: ArrayLike,
    *,
    prices: ArrayLike | None = None,
    limits: ArrayLike | None = None,
) -> np.ndarray:
    """Whole numbers n ≥ 1 that minimise Σ c/√n while Σ price·n ≤ total.

    For the unrolled Lipschitz bound, stage t of T has c = α^(T − t)·2rρ. Without prices this works under
    `jit` and `vmap`, where invalid arguments, or a total too large for the precision, give all zeros.

    Args:
        coefficients: The c of each stage.
        total: The budget.
        prices: What an example costs at each stage. None is 1.
        limits: The most examples that each stage can have.

    Returns:
        The number of examples for each stage. Rounding and limits aside, it is proportional to (c/price)^⅔.

    Example:
        >>> print(cl.design.allocate([1.0, 8.0], 100))
        [20 80]
    """
    c = checks.non_negative("coefficients", checks.finite("coefficients", coefficients))
    if c.ndim != 1 or not 0 < c.size <= MAX_STAGES:
        raise ValueError(
            f"coefficients has shape {c.shape}. Pass one a stage, for 1 to {MAX_STAGES:,} stages."
        )
    total = checks.size("total", total)
    if prices is not None and checks.is_traced((c, total, prices, limits)):
        raise ValueError("With prices the search runs on the host. Call allocate outside jit and vmap.")
    price = np.ones(c.size) if prices is None else check_prices(prices, c.size)
    caps = np.full(c.size, np.inf) if limits is None else checks.non_negative("limits", limits)
    if caps.shape != c.shape or (not checks.is_traced(caps) and (np.asarray(caps) < 1).any()):
        raise ValueError(f"limits must be {c.size} numbers of at least 1, one a stage. Use inf for no limit.")
    xp = array_module(c, total, caps)
    if (
        not checks.is_traced(total)
        and not price.sum() <= float(total) * (1 + 1e-12) <= MAX_TOTAL * price.min()
    ):
        raise ValueError(
            f"The budget is {total}, and one example for each of the {c.size} stages costs {price.sum():g}. "
            f"Use a budget from that up to {MAX_TOTAL * price.min():.0e}, or fewer stages."
        )

    c, total, caps = (xp.asarray(value, float) for value in (c, total, caps))
    valid = (
        (c >= 0).all() & (total * (1 + 1e-12) >= price.sum()) & (total * xp.finfo(c.dtype).eps < price.min())
    )
    # A stage with c = 0 gets only what the others cannot use.
    c = xp.maximum(c / xp.maximum(c.max(), 1e-30), 1e-20 if xp is np else 1e-12)
    total, caps = total * (1 + 1e-14), xp.floor(xp.minimum(caps, total / price + 1))
    n, multiplier = _greedy(xp, c, total, price, caps)
    if price.min() < price.max():
        n = _knapsack(c, total, price, caps, n, multiplier)
    return xp.where(valid, n, 0).astype(int)


def check_prices(prices: ArrayLike | None, count: int) -> np.ndarray:
    price = np.asarray(checks.finite("prices", prices), float)
    if price.shape != (count,) or (price <= 0).any():
        raise ValueError(f"prices must be {count} positive numbers, one for each task, but got {price}.")
    return price


def _gain(c: np.ndarray, n: np.ndarray) -> np.ndarray:
    """c/√n − c/√(n + 1), without the subtraction."""
    low, high = n**0.5, (n + 1) ** 0.5
    return c / (low * high * (low + high))


def _greedy(
    xp: ModuleType, c: np.ndarray, total: np.ndarray, price: np.ndarray, caps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Buy examples in the order of their gain for the money. With equal prices this is exact.

    It also gives the budget's Lagrange multiplier: the gain for the money at which buying first stopped.
    """

    def demand(log_multiplier: np.ndarray) -> np.ndarray:
        n = xp.clip(xp.floor(xp.exp((xp.log(c / (2 * price)) - log_multiplier) / 1.5)), 1, caps)
        return n + ((_gain(c, n) > xp.exp(log_multiplier) * price) & (n < caps))

    def affordable(log_multiplier: np.ndarray) -> np.ndarray:
        return xp.sum(price * demand(log_multiplier)) <= total

    def buy(n: np.ndarray) -> np.ndarray:
        allowed = (n < caps) & (price <= total - xp.sum(price * n))
        return n + (allowed & (xp.arange(n.size) == xp.argmax(xp.where(allowed, _gain(c, n) / price, -1))))

    cheapest = xp.min(xp.log(c / (4 * price)) - 1.5 * xp.log(caps + 1))
    log_multiplier = bisect(affordable, xp.stack([cheapest, xp.max(xp.log(c / price))]), 64)[1]
    return loops.repeat(c.size + (0 if xp is np else 16), buy, demand(log_multiplier)), xp.exp(log_multiplier)


def _knapsack(
    c: np.ndarray,
    total: np.ndarray,
    price: np.ndarray,
    caps: np.ndarray,
    n: np.ndarray,
    multiplier: np.ndarray,
) -> np.ndarray:
    """Unequal prices make a knapsack problem. Solve it stage by stage, among splits that could beat n."""
    centre = np.clip((c / (2 * multiplier * price)) ** (2 / 3), 1, caps)

    def priced(stage: int | slice, count: np.ndarray) -> np.ndarray:
        return c[stage] / np.sqrt(count) + multiplier * price[stage] * count

    # A split's objective is a Lagrangian lower bound, plus each stage's reduced cost, plus the money left.
    floors = priced(slice(None), centre)
    slack = np.sum(c / np.sqrt(n)) * (1 + 1e-14) - (floors.sum() - multiplier * total)
    *others, last = np.argsort(-price)
    splits, spent, value, reduced_cost = np.zeros((1, 0)), np.zeros(1), np.zeros(1), np.zeros(1)
    for stage in others:
        width = 1
        while any(
            1 <= end <= caps[stage] and priced(stage, end) - floors[stage] <= slack
            for end in (np.floor(centre[stage]) - width, np.ceil(centre[stage]) + width)
        ):
            width *= 2
        counts = np.arange(
            max(np.floor(centre[stage]) - width, 1), min(np.ceil(centre[stage]) + width, caps[stage]) + 1
        )
        # Only vast budgets get here: keep the most promising splits, at a loss far below one example's gain.
        parents = np.argsort(reduced_cost)[: max(_MAX_PARTIAL_SPLITS // len(counts), 1)]
        parent, count = (grid.ravel() for grid in np.meshgrid(parents, counts))
        spent, value = spent[parent] + price[stage] * count, value[parent] + c[stage] / np.sqrt(count)
        reduced_cost = reduced_cost[parent] + priced(stage, count) - floors[stage]
        kept = np.flatnonzero(reduced_cost <= slack)
        kept = kept[np.lexsort((value[kept], spent[kept]))]
        kept = kept[value[kept] < np.minimum.accumulate(np.append(np.inf, value[kept]))[:-1]]
        splits = np.column_stack([splits[parent[kept]], count[kept]])
        spent, value, reduced_cost = spent[kept], value[kept], reduced_cost[kept]

    rest = np.minimum(np.floor((total - spent) / price[last]), caps[last])
    value = np.where(rest >= 1, value + c[last] / np.sqrt(np.maximum(rest, 1)), np.inf)
    if not value.size or value.min() >= np.sum(c / np.sqrt(n)):
        return n
    best = np.empty_like(n)
    best[others], best[last] = splits[value.argmin()], rest[value.argmin()]
    return best
