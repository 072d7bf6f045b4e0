"""The expected loss when the margin y·⟨w, x⟩ is normal with mean m and deviation s > 0."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc


def normal_cdf(z: Array) -> Array:
    return erfc(-z / np.sqrt(2).item()) / 2


@functools.partial(jax.jit, static_argnums=2)
def _positive_part(mean: Array, s: Array, power: int = 1) -> Array:
    """E max(Z, 0)^power for Z ~ N(mean, s²)."""
    z = jnp.clip(mean / s, -40, 40)
    mass, density = normal_cdf(z), jnp.exp(-z * z / 2) / np.sqrt(2 * np.pi).item()
    if power == 1:
        return mean * mass + s * density
    return (mean * mean + s * s) * mass + mean * s * density


@jax.jit
def _logistic(m: Array, s: Array) -> Array:
    # The loss at z is E max(L − z, 0) for a logistic L. So the risk is an integral over the normal or
    # over L. The trapezoid rule converges geometrically if it runs over the narrower of the two.
    normal, logistic = np.arange(-18, 19) / 2, np.arange(-72, 73) / 2
    over_normal = jax.nn.softplus(-m - s * jnp.asarray(normal, m.dtype))
    over_logistic = _positive_part(jnp.asarray(logistic, m.dtype) - m, s)

    def average(values: Array, density: np.ndarray) -> Array:
        return jnp.sum(values * jnp.asarray(density / density.sum(), m.dtype))

    narrow = average(over_normal, np.exp(-(normal**2) / 2))
    return jnp.where(s < 1, narrow, average(over_logistic, np.cosh(logistic / 2) ** -2))


def _squared(m: Array, s: Array) -> Array:
    return ((1 - m) ** 2 + s * s) / 2


NORMAL_RISKS: dict[str, Callable[[Array, Array], Array]] = {
    "logistic": _logistic,
    "hinge": lambda m, s: _positive_part(1 - m, s),
    "squared_hinge": lambda m, s: _positive_part(1 - m, s, 2),
    "squared": _squared,
    "absolute": lambda m, s: _positive_part(1 - m, s) + _positive_part(m - 1, s),
    "huber": lambda m, s: _squared(m, s) - (_positive_part(-m, s, 2) + _positive_part(m - 2, s, 2)) / 2,
}


def _robust_absolute(m: Array, s: Array, shift: Array) -> Array:
    return NORMAL_RISKS["absolute"](m, s) + shift


def _robust_squared(m: Array, s: Array, shift: Array) -> Array:
    return _squared(m, s) + shift * NORMAL_RISKS["absolute"](m, s) + shift**2 / 2


def _robust_huber(m: Array, s: Array, shift: Array) -> Array:
    threshold = jnp.maximum(1 - shift, 0)  # The residual past which the loss is linear.
    beyond = _positive_part(1 - m - threshold, s, 2) + _positive_part(m - 1 - threshold, s, 2)
    return jnp.where(
        shift < 1, _robust_squared(m, s, shift) - beyond / 2, _robust_absolute(m, s, shift) - 0.5
    )


# The expected regression loss when an adversary adds `shift` to the size of every residual.
ROBUST_RISKS = {"squared": _robust_squared, "absolute": _robust_absolute, "huber": _robust_huber}
