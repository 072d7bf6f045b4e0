"""A designed and a gradient-tuned curriculum against a uniform one, at one budget and on fresh seeds."""

import jax
import jax.numpy as jnp
import numpy as np
from _options import options
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory.tasks import GaussianMixture

args = options(__doc__, "designed-curriculum", seeds=2000)
BUDGET, ANGLES = 200, np.array([80.0, 60.0, 40.0, 20.0])
TARGET = GaussianMixture(50, margin=1.0, noise=1.0)


def sources(angles: jax.Array) -> list[GaussianMixture]:
    """Cleaner than the target, but turned away from it."""
    return [GaussianMixture(50, margin=2.0, noise=1.0, angle=angle) for angle in angles]


def even(mus: jax.Array, angles: jax.Array = ANGLES) -> cl.Curriculum:
    return cl.Curriculum(map(cl.Stage, [*sources(angles), TARGET], [BUDGET // 5] * 5, mus))


# The uniform curriculum gets the best single μ, on seeds of its own.
pilot = cl.sweep(lambda mu: even([mu] * 5), {"mu": np.logspace(-2, 2, 17)}, range(10**6, 10**6 + 256))
mu = pilot["risk"].isel(stage=-1).mean("seed").idxmin("mu").item()
start = {"log_mus": np.full(5, np.log(mu)), "radians": np.radians(ANGLES)}
ARMS = {
    "uniform": even([mu] * 5),
    "designed": cl.design.curriculum(sources(ANGLES), TARGET, BUDGET),
    "gradient: mu": cl.design.tune(even([mu] * 5), jax.random.key(10**7)).curriculum,
    "gradient: mu and angles": cl.design.tune(
        lambda given: even(jnp.exp(given["log_mus"]), jnp.degrees(given["radians"])),
        jax.random.key(10**7),
        start,
    ).curriculum,
    "all on the target": cl.design.choose_mu(cl.Curriculum([cl.Stage(TARGET, BUDGET)])),
}
risk = 1000 * cl.sweep(lambda arm: ARMS[arm], {"arm": list(ARMS)}, args.seeds)["excess_risk"].isel(
    stage=-1, drop=True
)
tables = {
    "risk": cl.summarize(risk).assign_attrs(title="Excess risk on the target, in thousandths"),
    "paired": cl.paired_difference(risk, {"arm": "uniform"}).assign_attrs(
        title="Less the uniform one's, paired"
    ),
}

figure = Figure(figsize=(6.5, 3), layout="constrained")
ax, means = figure.subplots(), tables["risk"]["mean"]
ax.bar_label(
    ax.barh(list(ARMS), means, xerr=tables["risk"]["high"] - means, color="#0072B2"), fmt="%.1f", padding=4
)
ax.set(title=f"{BUDGET} examples in all", xlabel="excess risk on the target (thousandths)")
ax.margins(x=0.1)
ax.invert_yaxis()
ax.spines[["top", "right"]].set_visible(False)

findings = [
    f"{arm}: "
    + ", ".join(f"{stage.n} at {stage.task.angle:.0f}° (mu {stage.mu:.2g})" for stage in curriculum)
    for arm, curriculum in ARMS.items()
]
report = cl.experiments.Report({"seeds": args.seeds}, tables, {"designed_curriculum": figure}, findings)
report.save(args.out)
report.show()
