"""`compare` and `compare_table`: prepare the data, design the study, and judge it."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from cl_theory._compare.curricula.api import run_arms
from cl_theory._compare.data.arrays import prepare_arrays
from cl_theory._compare.data.columns import Columns
from cl_theory._compare.data.metrics import MetricChoice
from cl_theory._compare.data.missing import Codes, Ranges
from cl_theory._compare.data.splits import Prepared, dropped_for_time
from cl_theory._compare.data.table import Wanted, prepare_table, with_text
from cl_theory._compare.judging.judge import Options, judge, make_design
from cl_theory._compare.study import Study, study_of
from cl_theory._compare.views.command import command
from cl_theory._core.parameters import Params
from cl_theory._core.text import listed
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.design._search.found import Found

if TYPE_CHECKING:
    import xarray as xr

_FOR_CURRICULA = ("solver", "init", "store", "callback")


def compare(
    stages: Curriculum | Found | Iterable[tuple[ArrayLike, ArrayLike]],
    loss: str | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    solver: AnySolver | None = None,
    init: Params | None = None,
    store: str | os.PathLike[str] | None = None,
    callback: "Callable[[xr.DataArray], object] | None" = None,
    n: int | None = None,
    n_target: int | None = None,
    task: str | None = None,
    standardize: bool = False,
    level: float = 0.95,
    progress: bool | None = None,
    groups: Sequence[ArrayLike] | None = None,
    times: Sequence[ArrayLike] | None = None,
    metric: MetricChoice = None,
    hidden: Sequence[int] | None = None,
    model: object = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    trees: bool = False,
    leave_out: bool = False,
    split: str = "auto",
    trust: Sequence[str] = (),
) -> Study:
    """Does training through the earlier stages help on the last one? Judge that against controls.

    Given a `Curriculum`, it builds the controls that apply, and gives every arm the same updates, the same
    rows of the target, and the same tuning of its learning rate and its stopping point on validation rows.
    Only `seeds`, `solver`, `init`, `store`, `callback`, `level` and `progress` then apply.

    Given arrays, each seed draws training rows from every stage, and the target's other rows score all the
    arms. The model is linear, with an intercept, unless `hidden` or `model` is given. Scaling and tuning see
    training rows alone.

    Args:
        stages: A `Curriculum`, or what `cl.design.search` found. Or one (x, y) a stage, the target last.
            NaN in x is a missing value. y holds numbers, rows of numbers, classes of any type, or one-hot
            rows. DataFrames are matched to the target's by name.
        loss: Any of `cl.solve`'s. None is squared for a regression, and logistic or softmax for classes.
        seeds: A count, or the seeds themselves. None is 32, or 8 with a curriculum, with a network, with
            trees, or if `times` leaves no rows to draw. It falls to 5 for a very large table.
        solver: As in `cl.run`. Its learning rate is where the tuning begins.
        init: As in `cl.run`.
        store: A folder that keeps finished runs. The same call again makes only those that are missing.
        callback: Called as each run ends, with its error over `step`. Its coordinates give the `arm`, the
            `seed`, the `factor` on the rate, and whether its `rows` are for "validation" or the "test".
        n: Rows to train on from each source. None takes them all.
        n_target: Rows to train on from the target. None holds out 30%.
        task: "regression" or "classification". None goes by the loss, the metric and the labels: text,
            booleans and one-hot rows are classes, and if no loss is given, so are two values or up to ten
            whole numbers.
        standardize: Give every column the same spread. Otherwise columns keep their relative spread, up
            to a factor of 4 from the median, which suits principal components and embeddings.
        level: The intervals' coverage.
        progress: As in `cl.sweep`.
        groups: For each stage, each row's group, such as its patient. No group then both trains and tests.
        times: For each stage, each row's time, as numbers or dates. The target's latest rows are the test.
        metric: "rmse", "mae", "error", "balanced_error", "auc" or "log_loss". Or your own function from
            (predictions, labels) to one error a row. For classes, it gets each class's probability, or its
            score under a loss that has none, and the labels as positions among the sorted classes.
        hidden: The widths of an MLP's hidden layers.
        model: A Flax model, as for `cl.tasks.Network`. It gets the scaled features.
        steps: A network's updates in each stage. None is about 30 epochs, from 400 to 4,000.
        learning_rate: Adam's, for a network. None is 0.005.
        trees: Add scikit-learn's gradient-boosted trees as a yardstick.
        leave_out: Also run the curriculum without each source in turn, for `Study.sources`.
        split: "auto" keeps rows that depend on one another on one side of each split, and says so in a note.
            "random" draws single rows unless `groups` or `times` is given. Copies stay together under both.
        trust: Columns to take as they are, although one seems to give the label away or to hold a code for
            a missing value. An array's columns are called "x0", "x1" and so on, and its labels "y".

    Returns:
        A `Study`, with the verdict, every arm's metric, and the reasons.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (120,))
        >>> cl.compare([(x[:90], y[:90]), (x[90:], y[90:])], loss="squared", n_target=10).verdict
        'helps'
    """
    given = {name: value for name, value in locals().items() if value is not _DEFAULTS[name]}
    if isinstance(stages, Curriculum | Found):
        if extra := [
            name for name in given if name not in (*_FOR_CURRICULA, "stages", "seeds", "level", "progress")
        ]:
            raise ValueError(
                f"{extra[0]} is for arrays. A curriculum's own tasks and solver settle that, so leave it out."
            )
        if isinstance(stages, Curriculum):
            return study_of(run_arms(stages, solver, seeds, level, init, store, callback, progress))
        if solver is not None or init is not None:
            raise ValueError(
                "What a search found has its own solver and init. Leave them out, or pass its .curriculum."
            )
        own = stages.curriculum, stages.solver, seeds, level, stages.init, store, callback, progress
        return study_of(dataclasses.replace(run_arms(*own, list(stages.schedule.sources)), search=stages))
    if extra := [name for name in given if name in _FOR_CURRICULA]:
        raise ValueError(
            f"{extra[0]} is for a cl.Curriculum. Make one of your arrays with cl.tasks.Dataset, or leave it "
            "out."
        )
    prepared, names = prepare_arrays(
        stages, groups, times, loss, task, metric, standardize, split, listed(trust)
    )
    options = Options(seeds, n, n_target, level, trees, leave_out, hidden, model, steps, learning_rate)
    return _study(prepared, Columns(names, (), ()) if names else None, options, progress)


_DEFAULTS = {name: each.default for name, each in inspect.signature(compare).parameters.items()}


def compare_table(
    table: object,
    *,
    label: str,
    stage: str | None = None,
    order: Iterable[object] | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    categorical: Sequence[str] = (),
    where: Mapping[str, object] | Sequence[str] | None = None,
    loss: str | None = None,
    task: str | None = None,
    n: int | None = None,
    n_target: int | None = None,
    seeds: int | Iterable[int] | None = None,
    standardize: bool = True,
    level: float = 0.95,
    progress: bool | None = None,
    read_options: Mapping[str, str | int] | None = None,
    period: str | None = None,
    missing: Codes = None,
    group: str | None = None,
    time: str | None = None,
    text: str | Sequence[str] | None = None,
    encoder: str | os.PathLike[str] | None = None,
    metric: MetricChoice = None,
    hidden: Sequence[int] | None = None,
    model: object = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    trees: bool = False,
    leave_out: bool = False,
    split: str = "auto",
    trust: Sequence[str] = (),
) -> Study:
    """`cl.compare` for a table, as `cl-theory compare` does it.

    Args:
        table: A DataFrame, or the path of a CSV, JSON Lines, Excel or Parquet file. Or a list of them,
            a stage each.
        label: The column to predict.
        stage: The column that names each row's stage. `year:month` crosses two.
        order: The stages to use, the target last. None takes all, if the table tells their order.
        features: None takes all other columns. `hour:weekday` is a category for each pair of values.
        exclude: Columns to leave out of the features.
        categorical: Columns to treat as categories though they hold numbers or dates.
        where: Keep only the rows that have these values, as in `{"year": 2011}`, or that meet these
            conditions, as in `["age>=18", "site!=Oslo"]`.
        loss: As in `cl.compare`.
        task: As in `cl.compare`.
        n: As in `cl.compare`.
        n_target: As in `cl.compare`.
        seeds: As in `cl.compare`.
        standardize: As in `cl.compare`.
        level: As in `cl.compare`.
        progress: As in `cl.sweep`.
        read_options: Any of `delimiter`, `decimal`, `encoding`, `header`, `sheet` and `dates`.
        period: "day", "week", "month", "quarter" or "year": a stage for each, from the dates in `stage`.
        missing: Codes that stand for a missing value, as in `[-200]`, or by column, as in `{"age": 999}`.
        group: The column of each row's group, such as its patient. No group then both trains and tests.
        time: A column of dates or numbers. The target's latest rows are the test.
        text: Columns of sentences, to embed with `encoder`. They need the `text` extra.
        encoder: A sentence encoder's name on the Hugging Face hub, or its folder.
        metric: As in `cl.compare`.
        hidden: As in `cl.compare`.
        model: As in `cl.compare`. It gets the numbers, then the embeddings, then an input for each category.
        steps: As in `cl.compare`.
        learning_rate: As in `cl.compare`.
        trees: As in `cl.compare`.
        leave_out: As in `cl.compare`.
        split: As in `cl.compare`. "auto" also looks for a column of subjects or dates to split by.
        trust: As in `cl.compare`.

    Returns:
        A `Study`, whose model takes raw rows of such a table.

    Example:
        >>> import pandas as pd
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (120,))
        >>> table = pd.DataFrame(x).assign(y=y, week=[1] * 90 + [2] * 30)
        >>> cl.compare_table(table, label="y", stage="week", n_target=10).verdict
        'helps'
    """
    wanted = Wanted(
        label=label,
        stage=stage,
        period=period,
        order=order,
        where=where,
        features=features,
        exclude=exclude,
        categorical=categorical,
        text=text,
        encoder=encoder,
        missing=missing,
        group=group,
        time=time,
        loss=loss,
        task=task,
        metric=metric,
        standardize=standardize,
        split=split,
        trust=trust,
    )
    prepared, found = prepare_table(table, wanted, read_options or {})
    options = Options(seeds, n, n_target, level, trees, leave_out, hidden, model, steps, learning_rate)
    if encoder is not None:
        make_design(prepared.data, options)
        prepared, found = with_text(prepared, found, encoder, progress)
    study = _study(prepared, found, options, progress)
    if "sha256" in study.settings:
        study.settings["command"] = None if callable(metric) else command(study.settings)
    return study


def _study(prepared: Prepared, columns: Columns | None, options: Options, progress: bool | None) -> Study:
    outcome = judge(make_design(prepared.data, options), progress)
    data, trained = prepared.data, outcome.stages[-1].n
    fewer = f"This split leaves the target {trained:,} rows to train on, on average."
    changes: dict[str, Any] = {
        "notes": prepared.notes
        + dropped_for_time(data)
        + outcome.notes
        + [fewer] * (trained < (options.n_target or 0)),
        "warnings": prepared.warnings + prepared.dependence + outcome.warnings,
        "settings": prepared.settings | {"n": options.n and int(options.n)} | outcome.settings,
    }
    ranges = Ranges.of(data)._replace(codes=prepared.codes, trusted=tuple(prepared.settings["trust"]))
    return Study(**vars(outcome) | changes, _columns=columns, _ranges=ranges)
