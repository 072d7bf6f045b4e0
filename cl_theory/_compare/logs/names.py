"""Which arm and seed each logged score belongs to."""

import re

import pandas as pd

from cl_theory._compare.logs.log import Log, Wanted
from cl_theory._core.text import count, did_you_mean

MAX_ARMS, MAX_RUNS = 200, 100_000
_MARKS = " -_/.,:=#()[]"
_SEEDS = (
    re.compile(r"(?i)seed[-_ =:]?(\d+)"),
    re.compile(r"(?i)(?<![^\W_])(?:s|run|rep|trial|version)[-_ =:]?(\d+)(?![^\W_])"),
    # A last number, unless it is the end of 0.05 or of 3e-4.
    re.compile(r"(?<!\d)(?<!\d\.)(?<!\de-)(\d+)[)\]]?$"),
)


def split_name(name: str, pattern: re.Pattern[str] | None) -> tuple[str, str]:
    """The arm and the seed in a name such as ours-seed1. The seed is "" if the name has none."""
    if pattern is not None:
        if (match := pattern.search(name)) is None or not match["arm"]:
            raise ValueError(f"The run {name!r} does not match --pattern. Change it, or leave that run out.")
        return match["arm"], match.groupdict().get("seed") or ""
    for seed in _SEEDS:
        if match := seed.search(name):
            before, after = name[: match.start()].rstrip(_MARKS), name[match.end() :]
            return (before + after).strip(_MARKS), str(int(match[1]))
    return name, ""


def read_pattern(pattern: str | None) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    example = r"Write one such as '(?P<arm>\w+)-(?P<seed>\d+)'."
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"--pattern is not a regular expression: {error}. {example}") from None
    if "arm" not in compiled.groupindex:
        raise ValueError(f"--pattern has no group called arm. {example}")
    return compiled


def identify(log: Log, wanted: Wanted, pattern: re.Pattern[str] | None) -> pd.DataFrame:
    """The points, each with its arm and seed. A run that has no seed gets one of its own."""
    points, pair = log.points, {name.casefold(): name for name in (wanted.curriculum, wanted.baseline)}
    if len(pair) < 2:
        raise ValueError(f"The curriculum and the baseline are both {wanted.baseline!r}. Name two arms.")
    if not set(pair) & {arm.casefold() for arm in points["arm"].unique()}:  # The arms' column may name runs.
        points = points.assign(run=points["arm"].where(points["arm"] != "", points["run"]), arm="")
    elif (points["arm"] == "").any():  # A run's name cannot stand in for a few empty cells.
        points = points.assign(run=points["run"].where(points["arm"] != "", ""))
    nameless = (points["arm"] == "") & (points["run"] == "")
    if lost := (nameless & points["score"].notna()).sum():
        log.warnings.append(f"Left out {count(lost, 'score')} with no arm.")
    points = points[~nameless]

    keys = ["run", "arm", "seed"]
    if len(runs := points[keys].drop_duplicates()) > MAX_RUNS:
        raise ValueError(
            f"There are {len(runs):,} runs, and the limit is {MAX_RUNS:,}. Check --arm and --seed."
        )
    whole = set(pair) <= {run.casefold() for run in runs["run"]} and (runs["seed"] != "").all()
    found, spelling, example = [], dict(pair), ""
    for run, arm, seed in runs.itertuples(index=False):
        told = (arm and seed) or not run or run.casefold() in pair or whole
        own_arm, own_seed = (run, "") if told else split_name(run, pattern)
        if arm and not (pattern or "seed" in run or own_arm == "" or arm.casefold() in own_arm.casefold()):
            own_seed = ""  # The last digits of a tracker's random name are no seed.
        if not arm and own_seed:
            example = example or f"{run!r} is seed {seed or own_seed} of {own_arm}"
        arm = spelling.setdefault((arm or own_arm).casefold(), arm or own_arm)
        seed = seed or own_seed or (run if run.casefold() != arm.casefold() else "")
        found.append((arm, f"{seed} of {arm}" if seed and not wanted.seed else seed))
    log.notes += [f"The runs' names give their arms: {example}."] * bool(example)
    _check_arms(list(dict.fromkeys(arm for arm, _ in found)), wanted)
    own = pd.DataFrame(found, columns=["arm", "seed"]).iloc[points.groupby(keys, sort=False).ngroup()]
    return _without_repeats(_seeded(points.assign(arm=own["arm"].array, seed=own["seed"].array)), log)


def _check_arms(arms: list[str], wanted: Wanted) -> None:
    for flag, name in (("curriculum", wanted.curriculum), ("baseline", wanted.baseline)):
        if name not in arms:
            raise ValueError(
                f"There is no arm {name!r}.{did_you_mean(name, arms[:MAX_ARMS])} The arms are: "
                f"{', '.join(arms[:12]) or '(none)'}{', …' * (len(arms) > 12)}. Name one with --{flag}. If "
                "those are not the arms, name their column with --arm, or say how the runs are named with "
                "--pattern."
            )
    if len(arms) > MAX_ARMS:
        raise ValueError(
            f"There are {len(arms):,} arms, and the limit is {MAX_ARMS}. Choose some with --where."
        )


def _seeded(points: pd.DataFrame) -> pd.DataFrame:
    """Without seeds, rows that are all at one step are each a run. Otherwise an arm's rows are one run."""
    unknown = points["seed"] == ""
    some = unknown & (~unknown).groupby(points["arm"]).transform("any") & (points["run"] == "")
    if (scored := points[some & points["score"].notna()]).size:
        raise ValueError(
            f"Row {scored['row'].iloc[0]} has a score but no seed. Fill it in, or remove the row."
        )
    if "row" in points and points["step"].groupby(points["arm"]).nunique().max() < 2:
        own = "row " + points["row"].astype(str) + " of " + points["arm"]
    else:
        own = "the run of " + points["arm"]
    return points.assign(seed=points["seed"].mask(unknown, own))[~some]


def _without_repeats(points: pd.DataFrame, log: Log) -> pd.DataFrame:
    """A run that resumes logs some steps again. Two results at its last step are two runs under one name."""
    place = ["arm", "seed", "step"]
    if points["step"].notna().any():
        if (scored := points[points["step"].isna() & points["score"].notna()]).size:
            first = scored.iloc[0]
            raise ValueError(f"A score of {first['arm']} has no step. Fill it in, or remove its row.")
        points = points.assign(step=points["step"].fillna(0))
    scored = points.dropna(subset="score").drop_duplicates([*place, "score"], keep="last")
    repeated = scored.duplicated(place, keep="last")
    last = scored["step"].groupby([scored["arm"], scored["seed"]]).transform("max")
    if (twice := scored[repeated & ~(scored["step"] < last)]).size:
        arm, seed = twice.iloc[0][["arm", "seed"]]
        raise ValueError(
            f"There is more than one result for {f'seed {seed} of {arm}' if seed.isdecimal() else seed}. "
            "Name the columns that tell them apart with --seed and --step. If they are settings such as "
            "learning rates, choose one for each arm on validation rows, and keep it with --where."
        )
    if repeated.any():
        log.notes.append(
            f"Left out {count(repeated.sum(), 'score')} whose step was logged again, as after a restart."
        )
    return pd.concat([points.drop_duplicates(["arm", "seed"]).assign(score=float("nan")), scored[~repeated]])
