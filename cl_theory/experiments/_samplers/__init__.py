"""Every sampler against uniform training, on clean, noisy and imbalanced labels. The design is ours."""

from cl_theory.experiments._samplers.api import samplers

__all__ = ["samplers"]
