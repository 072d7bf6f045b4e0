"""The non-convex result on a small network: the best fit in a ball, by restarts, against its bound."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _options import options
from matplotlib.figure import Figure

import cl_theory as cl

args = options(__doc__, "small-network", seeds=64)
HIDDEN, INPUTS, LENGTH, NOISE, ALPHA = 4, 3, 3.0, 0.3, 0.5
SIZES = [25, 100, 400, 1600]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Teacher:
    """Labels from one layer of tanh units, with inputs on a sphere and uniform noise."""

    weights: jax.Array
    loss = "squared"

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(HIDDEN * INPUTS)

    def predict(self, params: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.tanh(x @ params.reshape(INPUTS, HIDDEN)).mean(axis=-1)

    def sample(self, key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        draws = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), (INPUTS + 1,)))(
            jnp.arange(n)
        )
        x = LENGTH * draws[:, 1:] / jnp.linalg.norm(draws[:, 1:], axis=1, keepdims=True)
        return x, self.predict(self.weights, x) + NOISE * jax.lax.erf(draws[:, 0] / 2**0.5)

    def evaluate(self, params: jax.Array) -> cl.tasks.Score:
        x, _ = self.sample(jax.random.key(2**31), 2000)
        excess = jnp.mean((self.predict(params, x) - self.predict(self.weights, x)) ** 2) / 2
        return cl.tasks.Score(jnp.sqrt(2 * excess + NOISE**2 / 3), excess + NOISE**2 / 6, excess)


draws = np.random.default_rng(0).normal(size=(2, HIDDEN * INPUTS)).astype(np.float32)
source, target = Teacher(draws[0]), Teacher(draws[0] + draws[1] / 2)
first = cl.Curriculum([cl.Stage(source, 400, mu=0.0)])
start = cl.run(first, jax.random.key(2**31 + 1), cl.Descent(optax.adam(0.03), 500, radius=5.0, restarts=15))
anchor, previous = start.params, float(start.excess_risk[0])
radius = float(cl.transfer.estimate_radius(source, target, anchor, jax.random.key(0), ALPHA).upper_estimate)
SGD = optax.sgd(1.0, momentum=0.9)
SOLVERS = {
    "8 starts in the ball": cl.Descent(SGD, 300, radius=radius, restarts=7),
    "1 start in the ball": cl.Descent(SGD, 300, radius=radius),
    "1 start, no ball": cl.Descent(SGD, 300),
}


def build(solver: str, n: int) -> cl.Curriculum:
    return cl.Curriculum([cl.Stage(target, n, 0.0, SOLVERS[solver])])


table = cl.summarize(
    cl.sweep(build, {"solver": list(SOLVERS), "n": SIZES}, args.seeds, init=anchor)["excess_risk"][..., 0]
)
reach = 2 + NOISE  # The largest residual.
constants = {"lipschitz": reach * LENGTH / HIDDEN**0.5, "loss_range": reach**2 / 2, "dim": HIDDEN * INPUTS}
bound = cl.bounds.nonconvex(
    radius=radius, n=np.array(SIZES), failure=0.05, alpha=ALPHA, previous=previous, **constants
)
untrained = float(target.evaluate(anchor).excess_risk)

figure = Figure(figsize=(6.5, 4.4), layout="constrained")
ax = cl.plot.curves(table, "n", "solver", ax=figure.subplots())
ax.plot(SIZES, bound, "k", label="bound, with probability 0.95")
ax.axhline(untrained, color="k", linestyle="--", label="not training")
ax.set(title="A network of four tanh units", yscale="log", ylabel="excess risk")
ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(0, 0.85), ncols=2)

findings = [f"r is at most {radius:.2f}. Not training leaves an excess risk of {untrained:.3g}."]
for label, means in [*zip(SOLVERS, table["mean"].values, strict=True), ("bound", bound)]:
    slope = np.polyfit(np.log(SIZES), np.log(means), 1)[0]
    findings.append(f"{label}: {means[0]:.3g} to {means[-1]:.3g}, rate n^{slope:.2f}")
report = cl.experiments.Report({"seeds": args.seeds}, {"risk": table}, {"small_network": figure}, findings)
report.save(args.out)
report.show()
