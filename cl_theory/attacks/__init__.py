"""Adversarial attacks on a classifier, and its accuracy under the worst of them.

The attacks are pure functions that work under `jit` and `vmap`. They share these arguments:

- `logits`: maps a batch of inputs to class scores, (batch, classes), or to one score each for two classes.
  It must treat each example on its own. An NNX module, or a bound linen one, runs in evaluation mode.
  A module or a `jax.tree_util.Partial` is compiled once; a plain function is compiled at each call.
- `x`, `y`: inputs, such as images of shape (batch, height, width, channels), and whole-number labels.
- `budget`, `norm`: the ball around each input, "linf" or "l2", in the inputs' own units. Put any
  normalisation inside `logits`.
- `bounds`: the least and the greatest value of an entry, or None for no limits.

Each returns inputs of the same shape, inside the ball and the bounds.
"""

from cl_theory.attacks._apgd import apgd
from cl_theory.attacks._pgd import fgsm, pgd
from cl_theory.attacks._robust_accuracy import MaskedGradientWarning, Robustness, robust_accuracy
from cl_theory.attacks._square import square

__all__ = ["MaskedGradientWarning", "Robustness", "apgd", "fgsm", "pgd", "robust_accuracy", "square"]
