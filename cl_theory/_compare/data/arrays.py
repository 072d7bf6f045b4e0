"""From arrays to a study's data."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cl_theory._compare.data.clues import feature_clues
from cl_theory._compare.data.columns import LARGEST
from cl_theory._compare.data.dependence import allow_for_dependence
from cl_theory._compare.data.features import Features
from cl_theory._compare.data.labels import read_labels
from cl_theory._compare.data.leaks import check_leaks
from cl_theory._compare.data.metrics import MetricChoice
from cl_theory._compare.data.missing import find_codes, taken_for_missing
from cl_theory._compare.data.splits import Data, Prepared, check_size
from cl_theory._core import checks
from cl_theory._core.text import count, did_you_mean

LABEL = "y"  # What messages call an array of labels.


def prepare_arrays(
    stages: Iterable[tuple[ArrayLike, ArrayLike]],
    groups: Iterable[ArrayLike] | None,
    times: Iterable[ArrayLike] | None,
    loss: str | None,
    task: str | None,
    metric: MetricChoice,
    standardize: bool,
    split: str = "auto",
    trust: Sequence[str] = (),
) -> tuple[Prepared, tuple[str, ...] | None]:
    """Also gives the columns' names, if the target is a DataFrame."""
    pairs = list(stages) if isinstance(stages, Iterable) else []
    if len(pairs) < 2 or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "stages must list at least two pairs (x, y), with the target's last. For a table, use "
            "cl.compare_table."
        )
    names, xs, ys = column_names(pairs[-1][0]), [], []
    for i, (x, y) in enumerate(pairs):
        xs.append(x := check_features(by_name(x, names, f"x of stage {i}"), f"x of stage {i}"))
        ys.append(y := check_labels(y, len(x), f"y of stage {i}"))
        first, own = ((x.shape[1:], y.shape[1:], y.dtype.kind in "UO") for x, y in ((xs[0], ys[0]), (x, y)))
        if first != own:
            raise ValueError(
                f"Stage 0 has x of shape {xs[0].shape} and {ys[0].dtype} y of shape {ys[0].shape}, but "
                f"stage {i} has {x.shape} and {y.dtype} {y.shape}. Give every stage the same columns and "
                "kind of label."
            )
    check_size(xs[0].shape[1] + 1, 0, len(xs))
    if loss in ("logistic", "hinge", "squared_hinge") and all(np.isin(y, (-1, 0, 1)).all() for y in ys):
        ys = _one_negative_class(ys)

    sizes, x, values = [len(x) for x in xs], np.concatenate(xs), np.concatenate(ys)
    ties, titles = (_groups(groups, sizes), _times(times, sizes)), names or unnamed(x.shape[1])
    check_trusted(trust, [*titles, LABEL])
    codes = {place: find_codes(x[:, place]) for place, name in enumerate(titles) if name not in trust}
    for place in filter(codes.get, codes):
        x[np.isin(x[:, place], codes[place]), place] = np.nan
    codes[-1] = find_codes(values.ravel()) if values.dtype.kind in "if" and LABEL not in trust else []
    notes = taken_for_missing({[*titles, LABEL][place]: own for place, own in codes.items() if own})
    stage = np.repeat(np.arange(len(sizes)), sizes)
    if codes[-1]:
        kept = ~np.isin(values, codes[-1]).reshape(len(x), -1).any(axis=1)
        x, values, stage = x[kept], values[kept], stage[kept]
        ties = None if ties[0] is None else ties[0][kept], None if ties[1] is None else ties[1][kept]
        notes.append(f"Dropped {count(np.sum(~kept), 'row')} with no label.")
    if gaps := int(np.isnan(x).any(axis=1).sum()):
        notes.append(f"Filled in missing values in {gaps:,} of the rows, with the training mean.")

    labels, y = read_labels(values, loss, task, metric)
    rows = {str(i): np.flatnonzero(stage == i) for i in range(len(sizes))}
    data = Data(Features.of_numbers(x), y, labels, rows, standardize, *ties)
    clues = feature_clues(data.features, titles)
    warnings = check_leaks(data, clues, trust, "Leave that out of x.")
    settings = {"grouped": groups is not None, "timed": times is not None, "trust": list(trust)}
    found = tuple((place, code) for place, own in codes.items() for code in own)
    return allow_for_dependence(Prepared(data, notes, warnings, [], settings, {}, found), clues, split), names


def unnamed(width: int) -> tuple[str, ...]:
    """What messages call an array's columns."""
    return tuple(f"x{i}" for i in range(width))


def check_trusted(trust: Sequence[str], names: Sequence[str]) -> None:
    if unknown := [name for name in trust if name not in names]:
        raise ValueError(
            f"There is no column {unknown[0]!r} to trust.{did_you_mean(unknown[0], names)} Name a feature, "
            f"such as {names[0]!r}, or the label, {names[-1]!r}."
        )


def _one_negative_class(ys: list[np.ndarray]) -> list[np.ndarray]:
    """One stage may write the negative class as 0 and another as −1, as `cl.solve` allows."""
    negatives = [set(np.unique(y[y <= 0]).tolist()) for y in ys]
    mixed = all(len(each) < 2 for each in negatives) and len(set().union(*negatives)) > 1
    return [(y > 0).astype(int) for y in ys] if mixed else ys


def _for_each_row(name: str, arrays: Iterable[ArrayLike] | None, sizes: list[int]) -> np.ndarray:
    found = [np.asarray(each) for each in arrays] if isinstance(arrays, Iterable) else []
    if [each.shape for each in found] != [(size,) for size in sizes]:
        raise ValueError(f"{name} must hold one flat array for each stage, of the lengths {sizes[:12]}.")
    import pandas as pd  # Only groups and times wait for it.

    if any(pd.isna(each).any() for each in found):
        raise ValueError(f"{name} has a missing value. Give every row one, or drop those rows.")
    if len({each.dtype.kind in "iufb" for each in found}) > 1:
        raise ValueError(f"{name} holds numbers in some stages only. Give every stage the same kind.")
    return np.concatenate(found)


def _groups(groups: Iterable[ArrayLike] | None, sizes: list[int]) -> np.ndarray | None:
    if groups is None:
        return None
    values = _for_each_row("groups", groups, sizes)
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]


def _times(times: Iterable[ArrayLike] | None, sizes: list[int]) -> np.ndarray | None:
    if times is None:
        return None
    values = _for_each_row("times", times, sizes)
    if values.dtype.kind not in "iufMm" and not all(hasattr(each, "isoformat") for each in values):
        raise ValueError("times must be numbers or dates. Convert text with pandas.to_datetime.")
    return np.unique(values, return_inverse=True)[1].astype(float)  # Only their order matters.


def check_features(x: ArrayLike, name: str = "x") -> np.ndarray:
    """A matrix of floats, in which NaN is a missing value."""
    if checks.is_traced(x):
        raise ValueError("A study runs on the host and cannot be traced. Under jit or vmap, use cl.run.")
    try:
        matrix = np.asarray(checks.numbers(name, x))
    except ValueError as error:
        raise ValueError(f"{error} For columns of text, use cl.compare_table.") from None
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"{name} has shape {matrix.shape}. Pass (rows, features), with at least one of each."
        )
    matrix = matrix if matrix.dtype in (np.float32, np.float64) else matrix.astype(float)
    if max(-float(np.fmin.reduce(matrix, None)), float(np.fmax.reduce(matrix, None))) > LARGEST:
        raise ValueError(
            f"{name} holds infinity or a number beyond {LARGEST:g}. Use NaN for a missing value."
        )
    return matrix


def column_names(x: object) -> tuple[str, ...] | None:
    """A DataFrame's names, if they are text and tell its columns apart."""
    names = tuple(getattr(x, "columns", ()))
    distinct = len(set(names)) == len(names) > 0
    return names if distinct and all(isinstance(name, str) for name in names) else None


def by_name(x: Any, names: tuple[str, ...] | None, name: str = "x") -> Any:
    """A DataFrame's columns in the order of `names`. Anything without names goes by position."""
    if names is None or (own := column_names(x)) is None:
        return x
    if missing := [each for each in names if each not in own]:
        raise ValueError(f"{name} has no column {missing[0]!r}. Add it, or pass an array to go by position.")
    return x[list(names)]


def check_labels(y: ArrayLike, rows: int, name: str = "y") -> np.ndarray:
    """Finite numbers, booleans or text."""
    labels = np.asarray(y)
    if labels.shape[:1] != (rows,) or labels.size == 0:
        raise ValueError(
            f"{name} has shape {labels.shape}, but there are {rows} rows. Give a label for each."
        )
    if labels.dtype.kind == "U" or (labels.dtype == object and all(isinstance(v, str) for v in labels.flat)):
        return labels
    labels = checks.numbers(name, labels)
    if not (np.abs(labels.astype(float)) <= LARGEST).all():
        raise ValueError(f"{name} holds NaN, infinity or a number beyond {LARGEST:g}. Drop those rows.")
    return labels if labels.dtype.kind in "iub" else labels.astype(float)
