"""Edits to a user's files between two jobs. What one does to the results decides whether it is refused."""

import shutil
import sys

import pytest

import cl_theory as cl
from cl_theory._sweep import reproduce

HELPERS = """
import jax.numpy as jnp
SHIFT = 0.5
TABLE = jnp.array([1.0, 2.0])
def squash(x):
    return jnp.tanh(x)
"""
JOB = '''
import dataclasses, functools, types
import jax, jax.numpy as jnp, numpy as np, optax
import cl_theory as cl
import helpers

SCALES = [1.0, 1.0]
OPTIONS = types.SimpleNamespace(noise=0.1)
WEIGHTS = {"loss": 1.0}
LOG = []

@dataclasses.dataclass
class Config:
    late_rate: float = 0.1
    title: str = "a"

CONFIG = Config()

@jax.custom_jvp
def through(x):
    return x

through.defjvp(lambda x, t: (x[0], 1.0 * t[0]))

@functools.partial(jax.tree_util.register_dataclass, data_fields=["slope"], meta_fields=["which"])
@dataclasses.dataclass(frozen=True)
class Wave:
    """A task."""
    slope: float
    which: int
    loss = "squared"
    power = 2

    def init(self, key):
        return jnp.full(2, 0.25)

    def sample(self, key, n):
        from helpers import SHIFT
        x = jnp.cos(jnp.arange(2.0 * n).reshape(n, 2) + jax.random.key_data(key)[0] % 7) + SHIFT
        return x, self.slope * x @ helpers.TABLE + OPTIONS.noise

    def predict(self, params, x):
        hidden = helpers.squash(x) * SCALES[self.which]
        return through(hidden @ params)

    def training_loss(self, params, x, y, key):
        return WEIGHTS["loss"] * (self.predict(params, x) - y) ** 2 / 2, params

    def evaluate(self, params):
        risk = jnp.sum(params**self.power)
        return cl.tasks.Score(jnp.sqrt(risk), risk, risk - 0.0)

def schedule(step):
    return jnp.where(step < 18, 0.1, CONFIG.late_rate)

def build(which):
    return cl.Curriculum([cl.Stage(Wave(1.5, which), n=8, mu=0.1)])

solver = cl.Descent(optax.sgd(schedule, momentum=0.5), steps=20)
grid = {"which": [0, 1]}
'''
CHANGES = [
    ("SHIFT = 0.5", "SHIFT = 0.6"),
    ("[1.0, 2.0]", "[1.0, 2.01]"),
    ("jnp.tanh(x)", "jnp.sin(x)"),
    ("noise=0.1", "noise=0.11"),
    ('{"loss": 1.0}', '{"loss": 1.1}'),
    ("late_rate: float = 0.1", "late_rate: float = 0.05"),  # The last two steps.
    ("Config()", "Config(0.2)"),
    ("step < 18, 0.1,", "step < 19, 0.1, 0.5 *"),
    ("1.0 * t[0]", "0.9 * t[0]"),  # Only a derivative.
    ("power = 2", "power = 4"),
    ("full(2, 0.25)", "full(2, 0.3)"),
    ("% 7", "% 5"),
    ("** 2 / 2", "** 2"),
    ("jnp.sqrt(risk)", "jnp.cbrt(risk)"),  # Only the error.
    ("risk - 0.0", "risk - 0.1"),
    ("helpers.squash(x)", "jnp.minimum(helpers.squash(x), 0.8)"),
    ("n=8", "n=9"),
    ("mu=0.1", "mu=0.100001"),
    ("momentum=0.5", "momentum=0.500001"),
    ("optax.sgd(schedule, momentum=0.5)", "optax.adam(schedule)"),
    ("steps=20", "steps=21"),
]
AT_ONE_POINT = [
    ("SCALES = [1.0, 1.0]", "SCALES = [1.0, 1.001]"),
    ("SCALES[self.which]", "SCALES[self.which] * (1 + self.which / 100)"),
    ("Wave(1.5, which)", "Wave(1.5 + which * 1e-6, which)"),
    ("[0, 1]}", "[1, 0]}"),
]
SAME_PROGRAM = [
    ("# nothing", "# nothing"),
    ('"""A task."""', '"""A task of waves."""  # Why.'),
    ("hidden", "features"),
    ("Wave", "Ripple"),
    ("slope", "gain"),
    ("schedule", "rate_at"),
    ("squash", "bounded"),
    ('title: str = "a"', 'title: str = "b"'),
    ("LOG = []", "LOG = [1]\nUNUSED = 3"),
    ("def init(self, key):", "def describe(self):\n        return 1\n\n    def init(self, key: jax.Array):"),
    ("        risk = ", "        LOG.append(params.shape)\n        risk = "),
    ("        risk = ", "        assert params.ndim == 1\n        unused = params + 1\n        risk = "),
    ("OPTIONS.noise", "0.1"),
    ("helpers.squash(x)", "jnp.tanh(x)"),
    ("from helpers import SHIFT", "SHIFT = helpers.SHIFT"),
    ("def build(which):", "def build(**point):\n    which = point['which']"),
]
SAME_RESULTS = [
    ("** 2 / 2", "** 2 * 0.5"),
    ("hidden @ params", "jnp.sum(hidden * params, axis=1)"),
    ("jnp.tanh(x)", "jnp.tanh(x / 3 * 3.0000002)"),
    ("jnp.tanh(x)", "jnp.clip(jnp.tanh(x), -5, 5)"),
]


def sweep(folder, seeds, old="", new="", points=1):
    """As a new process would: the files are read anew. Each point of the grid has programs of its own."""
    assert old in HELPERS + JOB + "# nothing"
    modules = {}
    try:
        for name, source in (("helpers", HELPERS), ("job", JOB)):
            modules[name] = sys.modules[name] = type(sys)(name)
            exec(source.replace(old, new), vars(modules[name]))
        job = modules["job"]
        grid = {"which": job.grid["which"][:points]}
        return cl.sweep(job.build, grid, seeds, store=folder, solver=job.solver, chunk_size=2)
    finally:
        for name in modules:
            del sys.modules[name]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sweep(folder := tmp_path_factory.mktemp("store"), 2)
    return folder


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_an_edit_that_changes_the_results_is_refused(store, old, new):
    with pytest.raises(ValueError, match="holds another experiment"):
        sweep(store, 3, old, new)
    assert cl.open_sweep(store).sizes["seed"] == 2


@pytest.mark.parametrize(("old", "new"), SAME_PROGRAM)
def test_an_edit_that_leaves_the_program_alone_costs_no_run(store, monkeypatch, old, new):
    monkeypatch.setattr(reproduce, "compute", None)
    assert sweep(store, 2, old, new).sizes["seed"] == 2


@pytest.mark.parametrize(("old", "new"), SAME_RESULTS)
def test_an_edit_within_rounding_is_checked_once(store, monkeypatch, old, new):
    assert sweep(store, 3, old, new).sizes["seed"] == 3
    monkeypatch.setattr(reproduce, "compute", None)
    assert sweep(store, 3, old, new).sizes["seed"] == 3


def test_an_edit_to_one_point_is_refused_and_old_results_are_not_handed_out(tmp_path):
    sweep(tmp_path, 2, points=2)
    for old, new in AT_ONE_POINT:
        with pytest.raises(ValueError, match="holds another experiment") as error:
            sweep(tmp_path, 2, old, new, points=2)
        assert "SCALES" not in old or "At which=1, seed 0, stage 0" in str(error.value)


@pytest.mark.slow
def test_code_that_calls_the_host_is_always_run(tmp_path):
    def through_host(factor):
        return (
            "jnp.tanh(x)",
            f"__import__('jax').pure_callback(lambda x: {factor} * x, x, x, vmap_method='expand_dims')",
        )

    sweep(tmp_path, 2, *through_host(1))
    with pytest.raises(ValueError, match="today's code gives"):
        sweep(tmp_path, 2, *through_host(0.9))
