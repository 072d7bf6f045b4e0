"""`cl-theory compare` from start to finish: the bike study, and tables of 100,000 and 1,000,000 rows."""

import argparse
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

COLUMNS, STAGES, SEEDS = 50, 4, 5
BIKE = "--label cnt --stage mnth --where yr=0 --order 1,2,3,4,5,6 --features hr:workingday,temp,hum,windspeed"


def write_table(path: Path, rows: int, classes: bool) -> None:
    """A linear law that drifts from stage to stage, written in blocks so that this process stays small."""
    rng = np.random.default_rng(0)
    laws = np.cumsum(rng.normal(size=(STAGES, COLUMNS - 2)), axis=0) / COLUMNS**0.5
    with path.open("wb") as stream:
        for block in range(rows // 50_000):
            x, stage = rng.normal(size=(50_000, COLUMNS - 2)).round(4), rng.integers(STAGES, size=50_000)
            y = np.einsum("ij,ij->i", x, laws[stage]) + rng.normal(size=len(x))
            columns = {f"x{i}": column for i, column in enumerate(x.T)}
            table = pa.table({**columns, "stage": stage, "y": y > 0 if classes else y.round(4)})
            pa.csv.write_csv(table, stream, pa.csv.WriteOptions(include_header=block == 0))


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak GiB of one fresh process."""
    program = [sys.executable, "-c", "from cl_theory._cli import app; app()", "compare", "--json"]
    start = time.perf_counter()
    with subprocess.Popen([*program, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    assert json.loads(output)["verdict"]
    return time.perf_counter() - start, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", action="store_true", help="two classes in place of a regression")
    classes = parser.parse_args().classes
    with tempfile.TemporaryDirectory() as name:
        folder, bike = Path(name), Path(os.environ.get("CL_THEORY_DATA", "."), "bike", "hour.csv")
        if bike.exists():
            outputs = "--report", folder / "report.html", "--model", folder / "model.json"
            seconds, peak = command(bike, *BIKE.split(), "--n", 80, "--n-target", 20, *outputs)
            print(f"The bike study, with its report and model: {seconds:.1f} s, {peak:.2f} GiB")
        times = []
        for rows in (100_000, 1_000_000):
            write_table(folder / "table.csv", rows, classes)
            seconds, peak = command(
                folder / "table.csv", "--label", "y", "--stage", "stage", "--seeds", SEEDS
            )
            print(
                f"{rows:,} rows × {COLUMNS} columns, {SEEDS} seeds: {seconds:.1f} s, {peak:.2f} GiB",
                flush=True,
            )
            times.append(seconds)
        print(f"Ratio: {times[1] / times[0]:.1f}")


if __name__ == "__main__":
    main()
