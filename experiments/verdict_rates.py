"""How often `cl.compare_table` says "helps" on simulated tables. `--seeds` counts the tables of a kind.

No kind is told of its groups or its time. A column that names them is in the table, but is no feature.
"""

import collections
import json
from collections.abc import Callable

import numpy as np
import pandas as pd
from _options import options
from scipy import signal

import cl_theory as cl

Rng = np.random.Generator


def table(x: np.ndarray, y: np.ndarray, in_target: np.ndarray, **more: object) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x").assign(y=y, stage=1 + in_target, **more)


def days(rows: int) -> pd.DatetimeIndex:
    return pd.date_range("2024-01-01", periods=rows)


def independent(rng: Rng, related: bool, strength: float = 4, features: int = 60) -> pd.DataFrame:
    """300 source rows and 60 target rows. `strength` is the ratio of signal to noise in variance."""
    x = rng.normal(size=(360, features))
    y = x @ rng.normal(scale=(strength / features) ** 0.5, size=features) + rng.normal(size=360)
    return table(x, np.r_[y[:300] if related else rng.permutation(y[:300]), y[300:]], np.arange(360) >= 300)


def copies(rng: Rng) -> pd.DataFrame:
    """The label is noise, and the source is 70 of the target's 100 rows."""
    x, y, rows = rng.integers(2, size=(100, 60)), rng.normal(size=100), np.r_[:70, :100]
    return table(x[rows], y[rows], np.arange(170) >= 70)


def subjects(rng: Rng, related: bool) -> pd.DataFrame:
    """30 subjects, with their own 60 features and offsets, have 10 source rows and 2 target rows each."""
    own, offsets, law = rng.normal(size=(30, 60)), rng.normal(size=30), rng.normal(size=60) * 0.25 * related
    who = np.concatenate([rng.permutation(np.repeat(np.arange(30), rows)) for rows in (10, 2)])
    x = own[who] + rng.normal(size=(360, 60))
    y = x @ law + offsets[who] + 0.5 * rng.normal(size=360)
    return table(x, y, np.arange(360) >= 300, patient_id=who)


def series(rng: Rng, related: bool, rows: int = 150) -> pd.DataFrame:
    """30 features and the noise each follow their last value with 0.9. The target follows 450 source rows."""
    walks = signal.lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(550 + rows, 31)), axis=0)[100:]
    x, in_target = walks[:, 1:], np.arange(450 + rows) >= 450
    y = walks[:, 0] + x @ rng.normal(scale=0.4, size=30) * (related | in_target)
    return table(x, y, in_target, date=days(len(y)))


def calendar(rng: Rng) -> pd.DataFrame:
    """Two sites share 160 days. The 10 features and the label are unrelated random walks."""
    walks = np.cumsum(rng.normal(size=(160, 11)), axis=0) / 4
    y = walks[:, 0] + 0.2 * rng.normal(size=160)
    return table(walks[:, 1:], y, rng.permutation(160) >= 100, date=days(160))


def curved(rng: Rng) -> pd.DataFrame:
    """A law that is not linear in the target, and labels that are noise in the source."""
    x = rng.normal(size=(500, 6))
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + 0.3 * rng.normal(size=500)
    return table(x, np.r_[rng.permutation(y[:300]), y[300:]], np.arange(500) >= 300)


# How a table is made, and the size of its study where that is not the usual one.
KINDS: dict[str, tuple[Callable[[Rng], pd.DataFrame], dict[str, object]]] = {
    "independent, noise": (lambda rng: independent(rng, False), {}),
    "independent, one law": (lambda rng: independent(rng, True), {}),
    "independent, one weak law": (lambda rng: independent(rng, True, 1), {}),
    "copies, noise": (copies, {"n_target": 20}),
    "subjects, offsets only": (lambda rng: subjects(rng, False), {}),
    "subjects, offsets only, a plain name": (
        lambda rng: subjects(rng, False).rename(columns={"patient_id": "who"}),
        {},
    ),
    "subjects, offsets only, no column": (lambda rng: subjects(rng, False).drop(columns="patient_id"), {}),
    "subjects, one law": (lambda rng: subjects(rng, True), {}),
    "short series, noise": (lambda rng: series(rng, False), {}),
    "short series, noise, no column": (lambda rng: series(rng, False).drop(columns="date"), {}),
    "long series, noise": (lambda rng: series(rng, False, 1000), {"n_target": 30}),
    "long series, one law": (lambda rng: series(rng, True, 1000), {"n_target": 30}),
    "shared calendar, noise": (calendar, {"n_target": 15}),
    "shared calendar, noise, no column": (lambda rng: calendar(rng).drop(columns="date"), {"n_target": 15}),
    "network, noise": (curved, {"hidden": [64], "seeds": 4}),
}


def outcome(frame: pd.DataFrame, sizes: dict[str, object]) -> list[str]:
    """The verdict, and how the study chose to split the rows."""
    features = [name for name in frame if name.startswith("x")]
    try:
        study = cl.compare_table(frame, label="y", stage="stage", features=features, **{"seeds": 8} | sizes)
    except ValueError:
        return ["refused"]
    return [study.verdict, *study.settings["detected"]]


if __name__ == "__main__":
    args, rows = options(__doc__, "verdict-rates", seeds=200, parts=True), []
    for kind, (make, sizes) in KINDS.items():
        counts = collections.Counter[str]()
        for seed in range(args.seeds if args.only in kind else 0):
            counts.update(outcome(make(np.random.default_rng([seed, 2026])), sizes))
        if counts:
            rows.append({"kind": kind, **counts})
            print(rows[-1], flush=True)
    rates = {"format_version": 3, "tables": args.seeds, "rows": rows}
    (args.out / "rates.json").write_text(json.dumps(rates))
