"""Set the experiment up, and share its runs among threads."""

import dataclasses
import functools
import hashlib
import statistics
import tempfile
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cl_theory as cl
from cl_theory._core.parameters import Params, count, scaled
from cl_theory._core.programs import DRAWING, program
from cl_theory._runtime.behaviour import program_digest, retraced
from cl_theory._runtime.checkpoints import open_checkpoints
from cl_theory._runtime.progress import progress_bar
from cl_theory._runtime.threads import with_this_threads_settings
from cl_theory.experiments._adversarial.presets import ANCHORED, Preset, read_preset
from cl_theory.experiments._adversarial.report import make_report
from cl_theory.experiments._adversarial.runs import Record, Runs
from cl_theory.experiments._report import Folder, Report, produce
from cl_theory.tasks._base import params_like

_VALIDATION_IMAGES = 5000  # The last of the training set. No preset trains on them.
_THREADS = 2  # One run leaves a CPU's cores idle between its products, and a second fills the gaps.


def adversarial_mnist(
    preset: str = "cpu",
    dataset: str = "mnist",
    *,
    out: Folder | None = None,
    model: object = None,
    progress: bool | None = None,
    **changes: object,
) -> Report:
    """Train against an ℓ∞ adversary at once, by a ramp of three stages, and by the same ramp anchored.

    All arms take the same number of steps from the same start.

    The budgets and the ramp are from
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). The other settings are ours.

    Args:
        preset: "smoke", "cpu" or "full".
        dataset: "mnist" or "fashion-mnist".
        out: A folder for the report and the checkpoints. A second call resumes from it.
        model: Your own network for (batch, 28, 28, 1) images and ten classes, as for `cl.tasks.Network`.
        progress: Whether to show progress and the time left. None does so in a terminal or notebook.
        **changes: Settings that replace the preset's, such as `seeds`, `steps`, `budgets` or `mus`.

    Returns:
        A `Report` of each arm's natural, PGD and worst-case accuracy at each budget.

    Example:
        >>> cl.experiments.adversarial_mnist("smoke", out="results/adversarial").show()  # doctest: +SKIP
    """
    settings = read_preset(preset, changes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out).expanduser() / "checkpoints"
        return produce(lambda: _experiment(preset, settings, dataset, model, folder, progress), out)


def _experiment(
    name: str, preset: Preset, dataset: str, model: object, folder: Path, show: bool | None
) -> Report:
    x, y, x_test, y_test = cl.data.load(dataset)
    split = len(x) - min(_VALIDATION_IMAGES, len(x) // 6)
    train = x[:split][: preset.train_images], y[:split][: preset.train_images]
    validation = x[split:][: preset.validation_images].copy(), y[split:][: preset.validation_images]
    test = x_test[: preset.test_images], y_test[: preset.test_images]
    images = cl.tasks.Dataset(*train, *validation, loss="softmax", classes=10)
    network = cl.tasks.Network(images, _cnn(tuple(preset.channels)) if model is None else model)

    digest = hashlib.sha256()
    for array in (*train, *validation, *test):
        digest.update(np.ascontiguousarray(array).data)
    identity = {
        "dataset": dataset,
        "data": digest.hexdigest()[:16],
        "parameters": count(params_like(network)),
    }
    probed = network, validation[0][:4], validation[1][:4]
    programs = program_digest(_probe, *probed)
    with (
        open_checkpoints(
            folder,
            preset.fixed() | identity,
            programs,
            lambda: program(retraced(_probe, programs or object()), DRAWING)(*probed),
        ) as store,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", cl.attacks.MaskedGradientWarning)  # The table flags it.
        full, short = _run_all(Runs(preset, network, validation, test, store), show)
    settings = {
        "preset": name,
        **dataclasses.asdict(preset),
        **identity,
        "device": jax.devices()[0].device_kind,
    }
    return make_report(settings, full, short)


def _probe(network: cl.tasks.Network, x: jax.Array, y: jax.Array) -> dict[str, list[jax.Array]]:
    """Numbers that tell one model from another, in its weights, dropout, batch statistics or gradients."""
    key = jax.random.key(0)
    params = network.init(key)
    losses, after = network.training_loss(params, x, y, key)
    changes = jax.tree.map(lambda new, old: jnp.abs(new.astype(float) - old).sum(), after.state, params.state)

    def loss(trainable: Params) -> jax.Array:
        return network.training_loss(params._replace(trainable=trainable), x, y, key)[0].mean()

    # Trained weights are larger, and reach parts of an activation that the first ones do not.
    value, gradient = jax.value_and_grad(loss)(scaled(params, jnp.asarray(4.0)).trainable)
    return {
        "probe": [network.predict(params, x), losses - losses.mean(), *jax.tree.leaves(changes)],
        "gradient": [value, optax.tree.norm(gradient)],
    }


@functools.cache
def _cnn(channels: tuple[int, ...]) -> Callable[..., object]:
    """One object for equal channels, so that a second call compiles nothing."""
    return functools.partial(cl.models.CNN, channels)


def _run_all(
    runs: Runs, show: bool | None
) -> tuple[list[list[dict[str, Record]]], list[list[dict[str, Record]]]]:
    """The full runs' records and the short ones', each by budget and then by seed."""
    preset, stop = runs.preset, threading.Event()
    total = sum(map(runs.work_left, preset.budgets))
    with progress_bar("Training and attacking", total, show) as tell, ThreadPoolExecutor(_THREADS) as pool:

        def advance(steps: float) -> None:
            if stop.is_set():
                raise InterruptedError
            tell(steps)

        @with_this_threads_settings
        def full_run(budget: float, seed: int) -> dict[str, Record]:
            return runs.full(budget, seed)

        @with_this_threads_settings
        def short_run(row: int, run: int) -> dict[str, Record]:
            mu = statistics.mode(seed.result()[ANCHORED]["mu"] for seed in full[row])
            return runs.short(preset.budgets[row], run, mu)

        runs = dataclasses.replace(runs, advance=advance)
        full = [
            [pool.submit(full_run, budget, seed) for seed in range(preset.seeds)] for budget in preset.budgets
        ]
        short = [
            [pool.submit(short_run, row, run) for run in range(preset.short_runs)] for row in range(len(full))
        ]
        try:
            for future in wait(
                [each for row in full + short for each in row], return_when=FIRST_EXCEPTION
            ).done:
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return [[f.result() for f in row] for row in full], [[f.result() for f in row] for row in short]
