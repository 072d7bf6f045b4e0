"""The time to a first answer in a fresh process, side by side with the release that git holds.

"Imports apart" is the time less what Python reports for importing. The steady rates are in logistic_grid.py,
softmax_grid.py and hinge_grid.py, and the time of `robust_accuracy` is in attack_strength.py.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _release import check_out
from _report import BIKE, BIKE_FLAGS, HERE, QUICK, begin, record, skip, timed
from scipy import ndimage

ROUNDS = 1 if QUICK else 3
SETUP = """
import jax, numpy as np, optax, cl_theory as cl
def build(mu=1.0, n=100):
    easy, hard = cl.tasks.GaussianMixture(100, 3.0, 0.5), cl.tasks.GaussianMixture(100, 1.0, 1.0)
    return cl.Curriculum([cl.Stage(easy, 100, 0.1), cl.Stage(hard, n, mu)])
def solve(n=100):
    x = np.random.default_rng(0).normal(size=(n, 20))
    assert cl.solve(x, np.sign(x[:, 0])).converged
def run(n=100, solver=None):
    assert np.all(np.asarray(cl.run(build(n=n), jax.random.key(0), solver).converged))
def sweep(count=3):
    assert cl.sweep(build, {"mu": [0.1, 1.0, 10.0, 100.0][:count]}, seeds=64)["converged"].all()
def descend(steps):
    run(solver=cl.Descent(optax.adam, steps, learning_rate=0.01))
"""
AGAIN = """
seen = []
def listen(event, *_, **__):
    seen.append(event.endswith("backend_compile_duration"))
jax.monitoring.register_event_duration_secs_listener(listen)
for name, first in {"solve": 100, "run": 100, "sweep": 3, "descend": 200}.items():
    globals()[name](first)
    seen.clear()
    globals()[name](first + 1)
    answer[f"{name}_{first + 1}_after_{first}"] = sum(seen)
"""
MANY_CLASSES = """
import numpy as np, cl_theory as cl
with np.load({!r}) as file:
    stages = list(zip(file["x"], file["y"]))
study = cl.compare(stages, loss="softmax", n=60, n_target=20, seeds=8)
answer = dict(verdict=study.verdict, arms={{name: arm.mean for name, arm in study.arms.items()}})
"""
TIMED = """
import json, time
start, answer = time.perf_counter(), {{}}
{}
print("\\n" + json.dumps([time.perf_counter() - start, answer]))
"""


class Run(NamedTuple):
    seconds: float
    imports_apart: float
    answer: Any


def command(*arguments: object) -> str:
    words = list(map(str, arguments))
    return f"from cl_theory._cli import app; assert not app({words!r}, standalone_mode=False)"


def environment(tree: Path, cache: Path) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    return own | {"PYTHONPATH": str(tree), "CL_THEORY_COMPILE_CACHE": str(cache)}


def fresh(code: str, tree: Path, cache: Path) -> Run:
    program = [sys.executable, "-X", "importtime", "-c", TIMED.format(code)]
    with tempfile.TemporaryDirectory() as empty:  # No run may find the files of another.
        given = environment(tree, cache)
        done = subprocess.run(program, cwd=empty, env=given, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    seconds, answer = json.loads(done.stdout.splitlines()[-1])
    # Python imports `site` and all that comes before it at start-up, before the clock runs.
    own_times = re.findall(r"^import time: +(\d+)", done.stderr.partition("| site\n")[2], re.MULTILINE)
    return Run(seconds, seconds - sum(map(int, own_times)) / 1e6, answer)


def side_by_side(case: str, code: str, release: Path | None, warm: bool = False) -> dict[str, list[Run]]:
    """Take turns, and record the medians. Each round begins with an empty cache."""
    trees = {"the release": release, "empty cache": HERE.parent, "warm cache": warm and HERE.parent}
    runs: dict[str, list[Run]] = {name: [] for name, tree in trees.items() if tree}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for name, found in runs.items():
                found.append(fresh(code, trees[name], Path(cache)))
    for name, found in runs.items():
        figures = {}
        for index, measure in enumerate(Run._fields[:2]):
            figures[measure] = statistics.median(run[index] for run in found)
            if release and name != "the release":
                pairs = zip(found, runs["the release"], strict=True)
                figures[f"share_of_release_{measure}"] = statistics.median(
                    a[index] / b[index] for a, b in pairs
                )
        record(case, name, peer=name == "the release", **figures)
    return runs


def write_digits(path: Path) -> None:
    """The first 6,400 MNIST digits below 6, in 8 stages that each turn by 10° more, as 130 components."""
    import cl_theory as cl

    images = cl.data.load("mnist", download=False)
    chosen = np.flatnonzero(images.y_train < 6)[:6400].reshape(8, 800)
    turned = [
        ndimage.rotate(images.x_train[rows], 10 * stage, axes=(1, 2), reshape=False, order=1)
        for stage, rows in enumerate(chosen)
    ]
    pixels = np.reshape(turned, (6400, -1))
    pixels = pixels - pixels.mean(axis=0)
    x = pixels @ np.linalg.eigh(pixels.T @ pixels)[1][:, ::-1][:, :130]
    np.savez(path, x=x.reshape(8, 800, -1), y=images.y_train[chosen])


def many_classes(folder: Path, release: Path | None) -> None:
    case = "The many-class study"
    try:
        write_digits(folder / "digits.npz")
    except ValueError as error:
        skip(case, error)
        return
    runs = side_by_side(case, MANY_CLASSES.format(str(folder / "digits.npz")), release)
    if release:
        ours, theirs = (runs[name][0].answer for name in ("empty cache", "the release"))
        moved = 100 * max(abs(ours["arms"][name] - mean) for name, mean in theirs["arms"].items())
        verdicts = f"says {ours['verdict']}, and the release {theirs['verdict']}"
        alike = ours["verdict"] == theirs["verdict"] and moved <= 1
        record(case, verdicts, accuracy=("most points that an arm moved", moved), accurate=alike)


def time_tests(folder: Path, release: Path | None) -> None:
    pytest = [sys.executable, "-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    trees, seconds = {"the release": release, "empty cache": HERE.parent, "warm cache": HERE.parent}, {}
    for name, tree in trees.items():
        if tree:
            given = {"cwd": tree, "env": environment(tree, folder / "compiled"), "stdout": sys.stderr}
            seconds[name], done = timed(lambda: subprocess.run([*pytest, "-qm", "not slow"], **given))  # noqa: B023
            share = {"share_of_release": seconds[name] / seconds["the release"]} if release else {}
            passed = done.returncode == 0
            record("make test", name, peer=tree == release, accurate=passed, seconds=seconds[name], **share)


def main() -> None:
    tests = begin(__doc__, tests="time `make test` in place of the first answers").tests
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        release = None if QUICK else check_out(folder / "release")
        if tests:
            time_tests(folder, release)
            return
        for call in ("solve", "run", "sweep"):
            side_by_side(f"A first cl.{call}", f"{SETUP}{call}()", release)
        counts = fresh(SETUP + AGAIN, HERE.parent, folder / "compiled").answer
        record("Programs compiled by a nearby call", "empty cache", **counts)
        if QUICK:
            return
        side_by_side("cl-theory --help", command("--help"), release)
        side_by_side("cl-theory gaussian", command("gaussian", "--out", "out"), release, warm=True)
        if BIKE.exists():
            study = "compare", BIKE, *BIKE_FLAGS.split(), "--report", "report.html", "--model", "model.json"
            side_by_side("The bike study", command(*study), release, True)
            side_by_side("The bike study with --split random", command(*study, "--split", "random"), None)
        else:
            skip("the bike study", f"{BIKE} is missing; set CL_THEORY_DATA to the folder that holds bike/.")
        many_classes(folder, release)


if __name__ == "__main__":
    main()
