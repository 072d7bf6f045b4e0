"""Columns in their own units, in float32, against Newton's method in float64."""

import numpy as np
import pandas as pd
import pytest
from cases import slow_except
from reference import newton_minimum, objective

import cl_theory as cl

pytestmark = pytest.mark.optimised
SMOOTH = ["logistic", "squared_hinge", "softmax", "squared", "huber"]
ROWS, COLUMNS = 1000, 16


def solved(x, y, loss, mu, shape=(ROWS, COLUMNS)):
    """Whether it converged. All tables are padded to one shape, to share a program."""
    x, y = (array.astype(np.float32).astype(float) for array in (x, y))
    rows, columns = ((0, new - old) for new, old in zip(shape, x.shape, strict=True))
    weights, classes = np.arange(shape[0]) < len(x), 3 if loss == "softmax" else None
    fit = cl.solve(np.pad(x, [rows, columns]), np.pad(y, rows), loss, mu, weights=weights, classes=classes)
    w = np.asarray(fit.params, float)[: x.shape[1]]
    assert objective(w, x, y, loss, mu) - newton_minimum(w, x, y, loss, mu) <= fit.gap
    return bool(fit.converged)


def table(seed, loss, rows, columns):
    """Correlated columns of scales from 1e-4 to 1e9, some far from zero as years are."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) * rng.uniform(0, 2)
    offsets = np.where(rng.random(columns) < 0.4, 10 ** rng.uniform(0, 2.3, columns), 0)
    x = (z + offsets) / (1 + offsets) * 10 ** rng.uniform(-4, 9, columns)
    x[:, 0] = 1
    scores = z @ rng.normal(size=(columns, 3)) * 2 / np.sqrt(columns) + rng.normal(size=(rows, 3))
    real = scores[:, 0] * 10 ** rng.uniform(0, 3)
    y = {"softmax": scores.argmax(axis=1), "squared": real, "huber": real}.get(loss, np.sign(real))
    return x, y, loss, float(np.float32(10 ** rng.uniform(-4, 0)))


@pytest.mark.slow
def test_nearly_all_random_tables_get_a_certificate_and_no_gap_is_too_small():
    sizes = [(rows, columns) for rows in (60, 200, 1000) for columns in (4, 8, 16)]
    assert sum(solved(*table(seed, SMOOTH[seed % 5], *sizes[seed % 9])) for seed in range(200)) >= 198


def test_rows_of_padding_do_not_spoil_a_wide_table():
    x = np.random.default_rng(0).normal(size=(20, 12, 48)) * np.logspace(-4, 7, 48)
    assert all(solved(each, each[:, 20], "squared", 2**-10, shape=(16, 48)) for each in x)


@pytest.mark.parametrize("loss", slow_except(SMOOTH, "logistic", "squared"))
def test_the_bike_table_with_its_years_and_timestamps(real_data, loss):
    rows = pd.read_csv(real_data("bike") / "hour.csv").sample(ROWS, random_state=0)
    seconds = pd.to_datetime(rows["dteday"]).astype("datetime64[s]").astype("int64")
    x = rows.assign(dteday=seconds, yr=rows["yr"] + 2011, casual=1).drop(columns="cnt").to_numpy(float)
    count = rows["cnt"].to_numpy(float)
    y = {"softmax": np.digitize(count, [80, 250]), "squared": count, "huber": count}.get(loss, count > 142)
    assert all(solved(x, y, loss, mu) for mu in (1e-4, 1e-2, 1.0))
