"""Sparse parity: is it the order that helps, or only having easy examples?"""

import functools

import numpy as np
import optax
from _options import options

import cl_theory as cl

BITS, USED, ROWS, STEPS = 50, 6, 64_000, 1000
CHANCES = (0.05, 0.15, 0.3, 0.5)  # That a bit is −1. The last is the target.
ARMS = {
    "curriculum": lambda curriculum: curriculum,
    "target only": cl.Curriculum.target_only,
    "reversed": cl.Curriculum.reversed,
    "mixed": cl.Curriculum.mixed,
}
model, rng = functools.partial(cl.models.MLP, [BITS, 128, 1]), np.random.default_rng(0)


def stage(chance: float) -> cl.Stage:
    x = np.where(rng.random((ROWS + 2000, BITS)) < chance, -1.0, 1.0)
    y = x[:, :USED].prod(axis=1)
    return cl.Stage(
        cl.tasks.Network(cl.tasks.Dataset(x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]), model), ROWS, mu=0.0
    )


given, curriculum = options(__doc__, "parity", seeds=8), cl.Curriculum(map(stage, CHANCES))
solver = cl.Descent(optax.adam(3e-3), STEPS, batch_size=64, carry_state=True, replace=False)
results = cl.sweep(
    lambda arm: ARMS[arm](curriculum), {"arm": list(ARMS)}, given.seeds, solver=solver, every=100
)
print(cl.summarize(100 * results["error"].isel(stage=-1, drop=True)).to_dataframe().round(2))
sooner = cl.updates_to_reach(results["curve"], 0.05, {"arm": "curriculum"})
print(
    "Updates to reach 5%, less the curriculum's:",
    sooner.drop_vars("first").drop_dims("seed").to_dataframe().round(2),
    sep="\n",
)
ax = cl.plot.curves(results["curve"].rename("error on the target"), x="step", hue="arm")
ax.figure.set_size_inches(7.5, 3.6)
ax.figure.savefig(given.out / "parity.png", dpi=130)
