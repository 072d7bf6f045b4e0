import errno
import fcntl

import jax.numpy as jnp
import pytest

from cl_theory._runtime.behaviour import program_digest
from cl_theory._runtime.checkpoints import open_checkpoints


def opened(folder, model=jnp.tanh):
    x = jnp.arange(3.0)
    return open_checkpoints(folder, {"steps": 3}, program_digest(model, x), lambda: {"probe": [model(x)]})


def test_a_model_is_judged_by_what_it_computes(tmp_path):
    for same in (jnp.tanh, lambda x: jnp.sinh(x) / jnp.cosh(x)):
        with opened(tmp_path, same) as store:
            store.remember("result", lambda: 1)
    with (
        pytest.raises(ValueError, match="model was another"),
        opened(tmp_path, lambda x: 1.001 * jnp.tanh(x)),
    ):
        pass


def test_a_file_system_without_flock_gets_no_lock_that_could_outlive_a_job(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    # The first stands for a job that was killed, and so never let go.
    with pytest.warns(RuntimeWarning, match="has no locks"), opened(tmp_path), opened(tmp_path) as store:
        assert store.has("settings")
