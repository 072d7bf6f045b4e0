"""Inside a user's own mesh, on two simulated devices."""

import pytest
from commands import finish, start

CODE = """
import sys, jax, numpy as np, cl_theory as cl
x = np.random.default_rng(0).normal(size=(2, 8, 3)).astype("f")
y = x.sum(axis=2)
ridge = np.linalg.solve(x.mT @ x / 8 + np.eye(3), x.mT @ y[..., None] / 8)[..., 0]
solve = lambda x, y: cl.solve(x, y, "squared", 1.0, tol=1e-9).params
curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(3), 8, solver=cl.SGD())])
run = lambda seed: cl.run(curriculum, jax.random.key(seed)).risk
both = lambda x, y, seeds: (jax.vmap(solve)(x, y), jax.vmap(run)(seeds))
mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
with jax.set_mesh(mesh):
    swept = cl.sweep(curriculum, seeds=2)["risk"]
    sharded = jax.device_put((x, y, np.arange(2)), jax.P("i"))
    function = jax.shard_map(both, out_specs=jax.P("i")) if sys.argv[1] == "shard_map" else both
    params, risks = jax.jit(function)(*sharded)
    np.testing.assert_allclose(params, ridge, atol=1e-4)
    np.testing.assert_allclose(risks, swept, rtol=1e-5)
    rows = jax.device_put((x[0], y[0]), jax.P("i"))
if function is both:
    np.testing.assert_allclose(solve(*rows), ridge[0], atol=1e-4)
print("agreed")
"""


@pytest.mark.parametrize("inside", ["shard_map", pytest.param("jit", marks=pytest.mark.slow)])
def test_solve_and_run_work_inside_shard_map_and_under_an_explicit_mesh(inside):
    assert finish(start(CODE, inside, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2))[0] == "agreed\n"
