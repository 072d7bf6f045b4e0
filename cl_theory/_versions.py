"""What a result was computed with."""

import platform

import jax
import numpy as np
import optax

import cl_theory


def versions() -> dict[str, str]:
    packages = {"cl-theory": cl_theory, "jax": jax, "optax": optax, "numpy": np}
    return {
        **{name: package.__version__ for name, package in packages.items()},
        "python": platform.python_version(),
        "device": jax.local_devices()[0].device_kind,
        "precision": np.dtype(jax.dtypes.canonicalize_dtype(float)).name,
    }
