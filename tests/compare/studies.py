"""Small simulated studies. They share a few shapes, so that little is compiled."""

import numpy as np
import pandas as pd

from cl_theory._compare.data import draws, splits
from cl_theory._compare.data.arrays import prepare_arrays
from cl_theory._compare.data.table import Wanted, prepare_table


def tables(seed=0, related=1.0, rows=(40, 40, 60), dim=12):
    """Sources whose law is `related` times the target's, plus noise."""
    rng = np.random.default_rng(seed)
    law, xs = rng.normal(size=dim), [rng.normal(size=(n, dim)) for n in rows]
    factors = [related] * (len(rows) - 1) + [1]
    return [(x, 50 + c * x @ law + rng.normal(size=len(x))) for x, c in zip(xs, factors, strict=True)]


def subjects(seed=0, law=0.0, rows=(4, 4, 4), count=10):
    """The stages and their groups. Each subject has features and an offset of its own."""
    rng = np.random.default_rng(seed)
    own, offsets, weights = (
        rng.normal(size=(count, 12)),
        3 * rng.normal(size=count),
        law * rng.normal(size=12),
    )
    groups = [rng.permutation(np.repeat(np.arange(count), each)) for each in rows]
    xs = [own[each] + (0.3 + bool(law)) * rng.normal(size=(len(each), 12)) for each in groups]
    return [
        (x, x @ weights + offsets[g] + rng.normal(size=len(x))) for x, g in zip(xs, groups, strict=True)
    ], groups


def prepared(stages, loss="squared", groups=None, times=None, metric=None):
    return prepare_arrays(stages, groups, times, loss, None, metric, True)[0]


def read(table, **options):
    """What `compare_table` makes of a table, short of training."""
    usual = dict.fromkeys(Wanted._fields) | {
        "label": "y",
        "stage": "stage",
        "standardize": True,
        "split": "auto",
    }
    return prepare_table(table, Wanted(**usual | options), {})[0]


def frame(stages, **more):
    """These stages as one table, with the features x0, x1 and so on."""
    parts = (pd.DataFrame(x).add_prefix("x").assign(y=y, stage=i) for i, (x, y) in enumerate(stages))
    return pd.concat(parts, ignore_index=True).assign(**more)


def drawn(stages, loss="squared", n_target=14, seed=0, **more):
    """One seed's draw, and its split."""
    sizes = splits.plan_sizes(data := prepared(stages, loss, **more).data, None, n_target)
    return draws.draw_split(data, sizes, rows := splits.split(data, sizes, seed)), rows


def real(rows):
    return (np.asarray(array[rows.weights > 0], float) for array in rows[:3])


def ridge(x, y, weights, strength, anchor):
    return anchor + np.linalg.solve(
        x.T * weights @ x + strength * np.eye(x.shape[1]), x.T * weights @ (y - x @ anchor)
    )
