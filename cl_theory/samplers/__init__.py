"""Samplers choose and weigh rows as training goes. They are pure pytrees, for a `cl.Stage` or any trainer.

    state = sampler.init(rows, steps)
    chosen = sampler.sample(state, key, batch_size)
    weights, state = sampler.update(state, chosen, losses)    # minimise Σ weights · losses / Σ weights

A row whose loss is not finite gets no weight, and leaves the state alone. All take `classes=`, each training
row's class. Rows are then chosen within each class, and a batch gives its classes their usual weight.
"""

from cl_theory.samplers._base import Sampler
from cl_theory.samplers._by_loss import Reducible, SelfPaced, SmallLoss, SuperLoss
from cl_theory.samplers._mixer import Mixer
from cl_theory.samplers._paced import Paced
from cl_theory.samplers._torch import TorchBatches

__all__ = ["Mixer", "Paced", "Reducible", "Sampler", "SelfPaced", "SmallLoss", "SuperLoss", "TorchBatches"]
