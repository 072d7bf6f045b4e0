"""XLA accepts some options that it no longer reads, so ours are judged by what they do."""

import jax
import jax.numpy as jnp
import numpy as np

from cl_theory._core.programs import SMALL_STEPS


def test_a_small_networks_kernels_are_ordered_for_one_thread():
    def chains(matrices):
        return [jnp.tanh(jnp.tanh(each @ each.T) @ each).T @ each for each in matrices]

    lowered = jax.jit(chains).lower([np.ones((64, 2), np.float32)] * 8)
    usual, ours = (lowered.compile(each).memory_analysis().temp_size_in_bytes for each in ({}, SMALL_STEPS))
    assert ours < usual / 4  # Chains that run side by side each need a buffer. In turn, they share one.
