"""adelie's logistic paths. It needs NumPy 1, so it runs in an environment of its own.

Each line of standard input gives two tolerances. The answer is the name of a file that holds the solutions.
"""

import sys
from pathlib import Path

import adelie
import numpy as np

folder = Path(sys.argv[1])
with np.load(folder / "problems.npz") as file:
    xs = [np.asfortranarray(x, np.float32) for x in file["x"]]
    ys, falling = (file["y"] > 0).astype(np.float32), file["mus"][::-1].astype(np.float32)
OPTIONS = {"alpha": 0, "lmda_path": falling, "intercept": False, "early_exit": False, "progress_bar": False}

for line in sys.stdin:
    tol, irls_tol = map(float, line.split())
    states = (
        adelie.grpnet(x, adelie.glm.binomial(y), tol=tol, irls_tol=irls_tol, **OPTIONS)
        for x, y in zip(xs, ys, strict=True)
    )
    np.save(folder / "solutions.npy", [state.betas.toarray()[::-1] for state in states])
    print(folder / "solutions.npy", flush=True)
