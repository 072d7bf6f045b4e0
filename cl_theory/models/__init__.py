"""Two small Flax NNX networks, and a faster convolution for your own on a CPU."""

from cl_theory.models._convolution import conv_general_dilated
from cl_theory.models._networks import CNN, MLP

__all__ = ["CNN", "MLP", "conv_general_dilated"]
