"""How often `cl.compare` says "helps" on simulated tables. `--seeds` is the number of each kind."""

import collections
import json

import numpy as np
from _options import options

import cl_theory as cl

args = options(__doc__, "verdict-rates", seeds=200)
SOURCE_ROWS, TARGET_ROWS = 300, 60
# Whether the source follows the target's law, the features, and the ratio of signal to noise in variance.
KINDS = [(False, 60, 4), (True, 60, 4), (True, 60, 1)]


def stages(seed: int, related: bool, features: int, signal: float) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng([seed, 2026])
    x = rng.normal(size=(SOURCE_ROWS + TARGET_ROWS, features))
    y = x @ rng.normal(scale=(signal / features) ** 0.5, size=features) + rng.normal(size=len(x))
    labels = y[:SOURCE_ROWS] if related else rng.permutation(y[:SOURCE_ROWS])
    return [(x[:SOURCE_ROWS], labels), (x[SOURCE_ROWS:], y[SOURCE_ROWS:])]


rows = []
for related, features, signal in KINDS:
    studies = (cl.compare(stages(seed, related, features, signal), "squared") for seed in range(args.seeds))
    verdicts = collections.Counter(study.verdict for study in studies)
    rows.append(
        {"source": "related" if related else "noise", "features": features, "signal": signal, **verdicts}
    )
    print(rows[-1], flush=True)
(args.out / "rates.json").write_text(
    json.dumps({"format_version": 1, "tables": args.seeds, "rows": rows}, indent=2)
)
