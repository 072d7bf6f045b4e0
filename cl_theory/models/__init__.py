"""Language models, two small Flax NNX networks, and a faster convolution for your own on a CPU."""

import importlib
from typing import TYPE_CHECKING

from cl_theory.models._convolution import conv_general_dilated
from cl_theory.models._language.model import LanguageModel, byte_model, pretrained

if TYPE_CHECKING:
    from cl_theory.models._networks import CNN, MLP

__all__ = ["CNN", "MLP", "LanguageModel", "byte_model", "conv_general_dilated", "pretrained"]


def __getattr__(name: str) -> type:
    """Flax is slow to load, so it waits until one of its networks is wanted."""
    if name not in ("CNN", "MLP"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._networks"), name)
