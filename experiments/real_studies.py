"""Three real studies of our design: a gradual rotation, one jump, and bike rentals.

It needs the bike table as $CL_THEORY_DATA/bike/hour.csv.
"""

import os
from pathlib import Path

import numpy as np
from _options import options

import cl_theory as cl

args = options(__doc__, "real-studies", seeds=48)
bike = Path(os.environ.get("CL_THEORY_DATA", "."), "bike", "hour.csv")
if not bike.is_file():
    raise SystemExit(f"There is no {bike}. Set CL_THEORY_DATA to the folder that holds bike/hour.csv.")


def record(name: str, study: cl.Study) -> None:
    print(f"\n# {name}\n{study}", flush=True)
    study.save_report(args.out / f"{name}.html")


# Sources are training images, and the target is the test set, so no image is in both.
*sources, last = cl.experiments.rotated_tasks(cl.data.load("mnist"), range(0, 91, 5), 50)
stages = [(task.x[:10_000, :-1], np.asarray(task.y[:10_000], int)) for task in sources]
stages.append((last.x_test[:, :-1], np.asarray(last.y_test, int)))

record("gradual", cl.compare(stages, "squared", args.seeds, n=20, n_target=20, task="classification"))
record(
    "jump",
    cl.compare([stages[0], stages[-1]], "squared", args.seeds, n=500, n_target=50, task="classification"),
)
columns = {"label": "cnt", "stage": "mnth", "features": ["hr:workingday", "temp", "hum", "windspeed"]}
record(
    "bike",
    cl.compare_table(
        bike, **columns, where={"yr": 0}, order=range(1, 7), n=80, n_target=20, seeds=args.seeds
    ),
)
record("gradual-softmax", cl.compare(stages, "softmax", args.seeds, n=20, n_target=20))
