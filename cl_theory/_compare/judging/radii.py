"""How far each stage of a study lies from the one before."""

import numpy as np

from cl_theory import transfer
from cl_theory._compare.data.draws import draw_split, padded_rows
from cl_theory._compare.data.splits import split
from cl_theory._compare.judging.measure import Design
from cl_theory._compare.tables.choose import trainer
from cl_theory._core.losses import get_loss
from cl_theory.tasks import Dataset
from cl_theory.tasks._dataset import pad_rows

MAX_ROWS = 2000


def measure_radii(design: Design, alpha: float) -> list[tuple[float, float]]:
    """Brackets on r for every stage after the first, at the anchors that one seed's curriculum reaches.

    Up to `MAX_ROWS` of a stage's rows stand for its distribution, test rows too: r feeds into no model.
    """
    data, sizes, seed = design.data, design.sizes, min(design.seeds)
    drawn = draw_split(data, sizes, split(data, sizes, seed))
    (trained,) = trainer(data, None, [drawn])("curriculum")
    labels, rng = drawn.labels, np.random.default_rng(seed)
    flat = labels.loss != "squared"
    classes = labels.outputs if get_loss(labels.loss).labels == "classes" else None
    longest = padded_rows(min(max(map(len, data.stages.values())), MAX_ROWS))

    def task(rows: np.ndarray) -> Dataset:
        rows = rng.permutation(rows)[:MAX_ROWS]
        x, y = drawn.scaling.encode(data.features, rows), labels.encode(data.y[rows])
        y = y[:, 0] if flat else y
        # One length lets all the stages share a compiled program.
        return pad_rows(Dataset(x, y, x[:1], y[:1], loss=labels.loss, classes=classes), longest, 1)

    tasks, brackets = map(task, data.stages.values()), []
    source = next(tasks)
    for target, fit in zip(tasks, trained.stages, strict=False):
        params = fit.params[: data.features.width]
        r = transfer.radius(source, target, params[:, 0] if flat and not classes else params, alpha)
        brackets.append((float(r.lower), float(r.upper)))
        source = target
    return brackets
