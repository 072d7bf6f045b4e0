"""Checks of features and labels that arrive as arrays."""

from typing import Any

import numpy as np

from cl_theory._compare.columns import LARGEST
from cl_theory._core import checks


def check_features(x: Any, name: str = "x") -> np.ndarray:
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


def column_names(x: Any) -> tuple[str, ...] | None:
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


def check_labels(y: Any, rows: int, name: str = "y") -> np.ndarray:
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
