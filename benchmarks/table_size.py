"""`cl-theory compare` from start to finish, beside the release: a network, and up to 1,000,000 rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from _release import check_out
from _report import HERE, QUICK, Record, begin, record

COLUMNS, STAGES, SEEDS = 50, 4, 5
SIZES, BLOCK = ((10_000, 100_000), 10_000) if QUICK else ((100_000, 1_000_000), 50_000)
NETWORK_FLAGS = "--label y --stage stage --n-target 100 --hidden 64"
# The command itself, then a last line with what only its own process can know.
PROGRAM = f"""
import json, sys
sys.path.append({str(HERE)!r})
from _report import compile_clock, peaks
from cl_theory._cli import app
compiling = compile_clock()
try:
    app()
finally:
    print("\\n" + json.dumps(dict(compile_seconds=compiling(), memory=peaks())))
"""


def write_table(path: Path, rows: int, classes: bool) -> None:
    """A linear law that drifts from stage to stage, written in blocks so that this process stays small."""
    rng = np.random.default_rng(0)
    laws = np.cumsum(rng.normal(size=(STAGES, COLUMNS - 2)), axis=0) / COLUMNS**0.5
    with path.open("wb") as stream:
        for block in range(rows // BLOCK):
            x, stage = rng.normal(size=(BLOCK, COLUMNS - 2)).round(4), rng.integers(STAGES, size=BLOCK)
            y = np.einsum("ij,ij->i", x, laws[stage]) + rng.normal(size=len(x))
            columns = {f"x{i}": column for i, column in enumerate(x.T)}
            table = pa.table({**columns, "stage": stage, "y": y > 0 if classes else y.round(4)})
            pa.csv.write_csv(table, stream, pa.csv.WriteOptions(include_header=block == 0))


def write_curved_table(path: Path) -> None:
    """3,000 rows in three stages, with a law that a linear model cannot learn."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4))
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + 0.3 * rng.normal(size=len(x))
    columns = {f"x{i}": column for i, column in enumerate(x.T)}
    pa.csv.write_csv(pa.table({**columns, "stage": np.arange(len(x)) % 3, "y": y}), path)


def command(tree: Path, *arguments: object) -> Record:
    """The seconds, compiling included, and the peaks of one fresh process."""
    program = [sys.executable, "-c", PROGRAM, "compare", "--json", *map(str, arguments)]
    start = time.perf_counter()
    cold = os.environ | {"CL_THEORY_COMPILE_CACHE": "off", "PYTHONPATH": str(tree)}
    process = subprocess.run(program, cwd=tree, stdout=subprocess.PIPE, env=cold, check=False)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"cl-theory compare exited with status {process.returncode}.")
    output, _, measured = process.stdout.rstrip().rpartition(b"\n")
    assert json.loads(output)["verdict"]
    return {"seconds": seconds, **json.loads(measured)}


def main() -> None:
    classes = begin(__doc__, classes="two classes in place of a regression").classes
    with tempfile.TemporaryDirectory() as name:
        table, release = Path(name, "table.csv"), None if QUICK else check_out(Path(name, "release"))

        def race(case: str, *flags: object) -> None:
            for side, tree in (("cl-theory compare, with compiling", HERE.parent), ("the release", release)):
                if tree:
                    measured = command(tree, table, *flags)
                    record(
                        case, side, 3600 / measured["seconds"], "studies/h", peer=tree == release, **measured
                    )

        if not QUICK:
            write_curved_table(table)
            race("3,000 rows, with --hidden 64", *NETWORK_FLAGS.split())
        for rows in SIZES:
            write_table(table, rows, classes)
            flags = "--label", "y", "--stage", "stage", "--seeds", SEEDS
            race(f"{rows:,} rows × {COLUMNS} columns, {SEEDS} seeds", *flags)


if __name__ == "__main__":
    main()
