"""How often `cl.compare` says "helps", or warns, on simulated tables. `--seeds` counts those of a kind."""

import collections
import json
from typing import Any

import numpy as np
from _options import options
from scipy import signal

import cl_theory as cl

args = options(__doc__, "verdict-rates", seeds=200, parts=True)
Table = tuple[list[tuple[np.ndarray, np.ndarray]], Any]


def independent(rng: np.random.Generator, related: bool, strength: float = 4, features: int = 60) -> Table:
    """300 source rows and 60 target rows. `strength` is the ratio of signal to noise in variance."""
    x = rng.normal(size=(360, features))
    y = x @ rng.normal(scale=(strength / features) ** 0.5, size=features) + rng.normal(size=360)
    return [(x[:300], y[:300] if related else rng.permutation(y[:300])), (x[300:], y[300:])], None


def subjects(rng: np.random.Generator, related: bool) -> Table:
    """30 subjects, with their own 60 features and offsets, have 10 source rows and 2 target rows each."""
    own, offsets, law = rng.normal(size=(30, 60)), rng.normal(size=30), rng.normal(size=60) * 0.25 * related
    groups = [rng.permutation(np.repeat(np.arange(30), rows)) for rows in (10, 2)]
    xs = [own[each] + rng.normal(size=(len(each), 60)) for each in groups]
    noise = [offsets[each] + 0.5 * rng.normal(size=len(each)) for each in groups]
    return [(x, x @ law + rest) for x, rest in zip(xs, noise, strict=True)], groups


def series(rng: np.random.Generator, related: bool, rows: int = 150) -> Table:
    """30 features and the noise each follow their last value with 0.9. The target follows 450 source rows."""
    walks = signal.lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(550 + rows, 31)), axis=0)[100:]
    x, y, times = walks[:, 1:], walks[:, 0].copy(), np.arange(450 + rows)
    y += x @ rng.normal(scale=0.4, size=30) * (related | (times >= 450))
    return [(x[:450], y[:450]), (x[450:], y[450:])], [times[:450], times[450:]]


def curved(rng: np.random.Generator) -> Table:
    """A law that is not linear in the target, and labels that are noise in the source."""
    x = rng.normal(size=(500, 6))
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + 0.3 * rng.normal(size=500)
    return [(x[:300], rng.permutation(y[:300])), (x[300:], y[300:])], None


# How a table is made, the argument that gets its groups or times, and further ones.
KINDS: dict[str, tuple[Any, str | None, dict[str, Any]]] = {
    "independent, noise": (lambda rng: independent(rng, False), None, {}),
    "independent, one law": (lambda rng: independent(rng, True), None, {}),
    "independent, one weak law": (lambda rng: independent(rng, True, 1), None, {}),
    "subjects, offsets only": (lambda rng: subjects(rng, False), None, {}),
    "subjects, offsets only, groups": (lambda rng: subjects(rng, False), "groups", {}),
    "subjects, one law, groups": (lambda rng: subjects(rng, True), "groups", {}),
    "short series, noise": (lambda rng: series(rng, False), None, {}),
    "short series, noise, times": (lambda rng: series(rng, False), "times", {"seeds": 2}),
    "long series, noise, times": (lambda rng: series(rng, False, 1000), "times", {"n_target": 30}),
    "long series, one law, times": (lambda rng: series(rng, True, 1000), "times", {"n_target": 30}),
    "network, noise": (curved, None, {"hidden": [64], "seeds": 4}),
}

rows = []
for kind, (make, argument, more) in KINDS.items():
    counts = collections.Counter[str]()
    for seed in range(args.seeds if args.only in kind else 0):
        stages, ties = make(np.random.default_rng([seed, 2026]))
        study = cl.compare(stages, "squared", **{"seeds": 8} | more | ({argument: ties} if argument else {}))
        counts.update(
            [
                study.verdict,
                *["warned"] * any("--group" in each or "--time" in each for each in study.warnings),
            ]
        )
    if counts:
        rows.append({"kind": kind, **counts})
        print(rows[-1], flush=True)
(args.out / "rates.json").write_text(json.dumps({"format_version": 2, "tables": args.seeds, "rows": rows}))
