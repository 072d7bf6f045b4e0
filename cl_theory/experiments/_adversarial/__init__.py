"""The slides' adversarial MNIST table, with the control that they lack: the ramp without the anchor."""

from cl_theory.experiments._adversarial.api import adversarial_mnist

__all__ = ["adversarial_mnist"]
