"""How often `cl.compare_runs` says "helps" on simulated logs. `--seeds` counts the logs of a kind.

A run's final loss is its seed's luck, which paired arms share, plus its own noise, whose spread is 1 unless
the kind says otherwise. Each kind is run with no gain, and with a gain of 3.
"""

import collections
import json
from typing import NamedTuple

import numpy as np
import pandas as pd
from _options import options

import cl_theory as cl

GAINS, STEPS = (0, 3), np.array([100, 200, 300])


class Kind(NamedTuple):
    """Each pair is for the curriculum and the baseline. `lost` says which of an arm's runs stop early."""

    seeds: tuple[range, range]
    luck: float = 0
    spreads: tuple[float, float] = (1, 1)
    crashes: tuple[int, int] = (0, 0)
    lost: str = "at random"
    skewed: bool = False


def same(seeds: int) -> tuple[range, range]:
    return range(seeds), range(seeds)


def apart(ours: int, base: int) -> tuple[range, range]:
    return range(ours), range(100, 100 + base)


KINDS = {
    "paired, 3 seeds": Kind(same(3), luck=3),
    "paired, 5 seeds": Kind(same(5), luck=3),
    "paired, 8 seeds": Kind(same(8), luck=3),
    "paired, 5 seeds, skewed noise": Kind(same(5), luck=3, skewed=True),
    "unpaired, 5 runs an arm": Kind(apart(5, 5)),
    "unpaired, 3 runs of spread 2 and 10 of spread 0.5": Kind(apart(3, 10), spreads=(2, 0.5)),
    "unpaired, 8 runs of spread 2 and 8 of spread 0.5, skewed": Kind(
        apart(8, 8), spreads=(2, 0.5), skewed=True
    ),
    "partly paired, 8 runs an arm with 4 in common": Kind((range(8), range(4, 12)), luck=1),
    "paired, 8 seeds, a crash in each arm": Kind(same(8), luck=3, crashes=(1, 1)),
    "paired, 8 seeds, the curriculum's worst 2 crash": Kind(same(8), crashes=(2, 0), lost="worst"),
    "unpaired, 12 runs an arm, the curriculum's worst 4 crash": Kind(
        apart(12, 12), crashes=(4, 0), lost="worst"
    ),
}


def log(rng: np.random.Generator, kind: Kind, gain: float) -> pd.DataFrame:
    luck, rows = kind.luck * rng.normal(size=200), []
    for place, arm in enumerate(("curriculum", "target_only")):
        seeds = kind.seeds[place]
        noise = rng.exponential(size=len(seeds)) - 1 if kind.skewed else rng.normal(size=len(seeds))
        finals = 50 + luck[seeds] + kind.spreads[place] * noise - gain * (arm == "curriculum")
        order = np.argsort(-finals) if kind.lost == "worst" else rng.permutation(len(seeds))
        for run, (seed, final) in enumerate(zip(seeds, finals, strict=True)):
            steps = STEPS[: rng.integers(1, len(STEPS))] if run in order[: kind.crashes[place]] else STEPS
            rows += [(arm, seed, step, final + (STEPS[-1] - step) / 10) for step in steps]
    return pd.DataFrame(rows, columns=["arm", "seed", "step", "loss"])


if __name__ == "__main__":
    args, found = options(__doc__, "log-rates", seeds=1000, parts=True), []
    for number, (name, kind) in enumerate(KINDS.items()):
        for gain in GAINS if args.only in name else ():
            logs = (
                log(np.random.default_rng([seed, number, gain]), kind, gain) for seed in range(args.seeds)
            )
            counts = collections.Counter(cl.compare_runs(each, metric="loss").verdict for each in logs)
            found.append({"kind": name, "gain": gain, **counts})
            print(found[-1], flush=True)
    rates = {"format_version": 1, "logs": args.seeds, "rows": found}
    (args.out / "rates.json").write_text(json.dumps(rates))
