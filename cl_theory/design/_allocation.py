"""Splitting a budget of examples over stages."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory.bounds._assumptions import array_module

MAX_STAGES, MAX_TOTAL = 10_000, 10**12
_MAX_PARTIAL_SPLITS = 1_000_000


def allocate(
    coefficients: ArrayLike,
    total: ArrayLike,
    *,
    prices: ArrayLike | None = None,
    limits: ArrayLike | None = None,
) -> Any:
    """Whole numbers n ≥ 1 that minimise Σ c/√n while Σ price·n ≤ total.

    For the unrolled Lipschitz bound, stage t of T has c = α^(T − t)·2rρ. Without prices this works under
    `jit` and `vmap`, where invalid arguments, or a total too large for the precision, give all zeros.

    Args:
        coefficients: The c of each stage.
        total: The budget.
        prices: What an example costs at each stage. None is 1.
        limits: The most examples that each stage can have.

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
    most = np.full(c.size, np.inf) if limits is None else checks.non_negative("limits", limits)
    if most.shape != c.shape or (not checks.is_traced(most) and (np.asarray(most) < 1).any()):
        raise ValueError(f"limits must be {c.size} numbers of at least 1, one a stage. Use inf for no limit.")
    xp = array_module(c, total, most)
    if (
        not checks.is_traced(total)
        and not price.sum() <= float(total) * (1 + 1e-12) <= MAX_TOTAL * price.min()
    ):
        raise ValueError(
            f"The budget is {total}, and one example for each of the {c.size} stages costs {price.sum():g}. "
            f"Use a budget from that up to {MAX_TOTAL * price.min():.0e}, or fewer stages."
        )

    c, total, most = (xp.asarray(value, float) for value in (c, total, most))
    valid = (
        (c >= 0).all() & (total * (1 + 1e-12) >= price.sum()) & (total * xp.finfo(c.dtype).eps < price.min())
    )
    # A stage with c = 0 gets only what the others cannot use.
    c = xp.maximum(c / xp.maximum(c.max(), 1e-30), 1e-20 if xp is np else 1e-12)
    total, most = total * (1 + 1e-14), xp.floor(xp.minimum(most, total / price + 1))
    n, worth = _by_margins(xp, c, total, price, most)
    if price.min() < price.max():
        n = _exactly(c, total, price, most, n, worth)
    return xp.where(valid, n, 0).astype(int)


def check_prices(prices: Any, count: int) -> np.ndarray:
    price = np.asarray(checks.finite("prices", prices), float)
    if price.shape != (count,) or (price <= 0).any():
        raise ValueError(f"prices must be {count} positive numbers, one for each task, but got {price}.")
    return price


def _gain(c: Any, n: Any) -> Any:
    """c/√n − c/√(n + 1), without the subtraction."""
    low, high = n**0.5, (n + 1) ** 0.5
    return c / (low * high * (low + high))


def _by_margins(xp: Any, c: Any, total: Any, price: Any, most: Any) -> tuple[Any, Any]:
    """Buy examples in the order of their gain for the money. With equal prices this is exact.

    It also gives the worth of money: the gain for the money below which nothing was bought at first.
    """

    def repeat(times: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        if xp is not np:
            return jax.lax.fori_loop(0, times, body, state)
        for index in range(times):
            state = body(index, state)
        return state

    def demand(log_worth: Any) -> Any:
        n = xp.clip(xp.floor(xp.exp((xp.log(c / (2 * price)) - log_worth) / 1.5)), 1, most)
        return n + ((_gain(c, n) > xp.exp(log_worth) * price) & (n < most))

    def halve(_: Any, ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        return xp.where(
            xp.sum(price * demand(middle)) <= total, xp.stack([ends[0], middle]), xp.stack([middle, ends[1]])
        )

    def buy(_: Any, n: Any) -> Any:
        affordable = (n < most) & (price <= total - xp.sum(price * n))
        return n + (
            affordable & (xp.arange(n.size) == xp.argmax(xp.where(affordable, _gain(c, n) / price, -1)))
        )

    cheapest = xp.min(xp.log(c / (4 * price)) - 1.5 * xp.log(most + 1))
    log_worth = repeat(64, halve, xp.stack([cheapest, xp.max(xp.log(c / price))]))[1]
    return repeat(c.size + (0 if xp is np else 16), buy, demand(log_worth)), xp.exp(log_worth)


def _exactly(c: Any, total: Any, price: Any, most: Any, n: Any, worth: Any) -> Any:
    """Unequal prices make a knapsack problem. Solve it stage by stage, among splits that could beat n."""
    centre = np.clip((c / (2 * worth * price)) ** (2 / 3), 1, most)

    def priced(stage: Any, count: Any) -> Any:
        return c[stage] / np.sqrt(count) + worth * price[stage] * count

    # A split's objective is a Lagrangian lower bound, plus each stage's regret, plus the money left.
    floors = priced(slice(None), centre)
    slack = np.sum(c / np.sqrt(n)) * (1 + 1e-14) - (floors.sum() - worth * total)
    *others, last = np.argsort(-price)
    splits, spent, value, regret = np.zeros((1, 0)), np.zeros(1), np.zeros(1), np.zeros(1)
    for stage in others:
        reach = 1
        while any(
            1 <= end <= most[stage] and priced(stage, end) - floors[stage] <= slack
            for end in (np.floor(centre[stage]) - reach, np.ceil(centre[stage]) + reach)
        ):
            reach *= 2
        counts = np.arange(
            max(np.floor(centre[stage]) - reach, 1), min(np.ceil(centre[stage]) + reach, most[stage]) + 1
        )
        # Only vast budgets get here: keep the most promising splits, at a loss far below one example's gain.
        parents = np.argsort(regret)[: max(_MAX_PARTIAL_SPLITS // len(counts), 1)]
        parent, count = (grid.ravel() for grid in np.meshgrid(parents, counts))
        spent, value = spent[parent] + price[stage] * count, value[parent] + c[stage] / np.sqrt(count)
        regret = regret[parent] + priced(stage, count) - floors[stage]
        kept = np.flatnonzero(regret <= slack)
        kept = kept[np.lexsort((value[kept], spent[kept]))]
        kept = kept[value[kept] < np.minimum.accumulate(np.append(np.inf, value[kept]))[:-1]]
        splits = np.column_stack([splits[parent[kept]], count[kept]])
        spent, value, regret = spent[kept], value[kept], regret[kept]

    rest = np.minimum(np.floor((total - spent) / price[last]), most[last])
    value = np.where(rest >= 1, value + c[last] / np.sqrt(np.maximum(rest, 1)), np.inf)
    if not value.size or value.min() >= np.sum(c / np.sqrt(n)):
        return n
    best = np.empty_like(n)
    best[others], best[last] = splits[value.argmin()], rest[value.argmin()]
    return best
