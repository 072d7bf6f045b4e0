"""What `import cl_theory` adds to importing jax and optax, in fresh processes."""

import statistics
import subprocess
import sys

from _report import QUICK, begin, record

PROGRAM = """
import time
start = time.perf_counter()
import jax, optax
between = time.perf_counter()
import cl_theory
print(between - start, time.perf_counter() - between)
"""

if __name__ == "__main__":
    begin(__doc__)
    runs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(4 if QUICK else 10)
    ]
    # The first run may still be writing bytecode.
    theirs, ours = (statistics.median(map(float, times)) for times in zip(*runs[1:], strict=True))
    record(
        "a fresh process", "import cl_theory", seconds=ours, jax_and_optax_seconds=theirs, ratio=ours / theirs
    )
