"""What a result was computed with."""

import platform
from importlib import metadata

import jax
import numpy as np
import optax

from cl_theory import _version


def versions() -> dict[str, str]:
    packages = {"cl-theory": _version, "jax": jax, "optax": optax, "numpy": np}
    return {
        **{name: package.__version__ for name, package in packages.items()},
        "flax": metadata.version("flax"),  # Importing it takes a second.
        "python": platform.python_version(),
        "device": jax.local_devices()[0].device_kind,
        "precision": np.dtype(jax.dtypes.canonicalize_dtype(float)).name,
    }
