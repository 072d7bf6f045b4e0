"""A trained arm with its preprocessing."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from cl_theory._compare.data.arrays import (
    LABEL,
    by_name,
    check_features,
    check_labels,
    check_trusted,
    unnamed,
)
from cl_theory._compare.data.clues import feature_clues
from cl_theory._compare.data.columns import Columns, read_label
from cl_theory._compare.data.draws import Draw, draw, padded_width
from cl_theory._compare.data.features import Features, Scaling, float_type
from cl_theory._compare.data.files import is_file
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.data.leaks import check_leaks
from cl_theory._compare.data.missing import Ranges
from cl_theory._compare.data.neighbours import alike_in_file, blocks
from cl_theory._compare.data.splits import MIN_ROWS, Data, check_size
from cl_theory._compare.data.stages import Where, read_conditions
from cl_theory._compare.data.table import column_clues
from cl_theory._compare.saved import file, inputs
from cl_theory._compare.tables.arms import ARMS, YARDSTICKS
from cl_theory._compare.tables.choose import trainer
from cl_theory._compare.tables.fits import Fitted, Trained, aged
from cl_theory._compare.tables.linear import MAX_CURVATURE_SIZE, curvature_size
from cl_theory._compare.tables.neural import Neural, make_task, outputs, widened
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory._core.parameters import Params
from cl_theory._core.text import count, listed
from cl_theory._solvers.tuning import summed_hessian

if TYPE_CHECKING:
    from cl_theory._tables import Table

T = TypeVar("T")
ReadOptions = Mapping[str, str | int] | None
Ties = tuple[np.ndarray | None, np.ndarray | None]
MODEL_ARMS = [name for name in ARMS if name not in YARDSTICKS]
_ANCHORS = {"plain": "curriculum", "rescaled": "rescaled", "curvature": "curvature"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A linear model or a network that takes raw rows. Get one from `Study.model` or `Model.load`.

    One that was trained on a table takes a DataFrame or a file's path, and finds its columns by name.
    One that was trained on arrays takes an array. Unseen categories and missing values give a warning.
    So does a code such as −200 that lies far from all that training saw, which counts as a missing value.

    Attributes:
        arm: How it was trained.
        stages: The names of the stages, the latest last.
        label: The name of the label's column, for a table.
        chosen: What tuning chose at the latest stage.
        converged: Whether that stage's solver met its tolerance.
        updates: How many of the stages `update` added. None if its file is too old to tell.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (120,))
        >>> study = cl.compare([(x[:90], y[:90]), (x[90:], y[90:])], loss="squared", n_target=10)
        >>> study.model("constant").predict(x[:3]).shape
        (3,)
    """

    arm: str
    stages: tuple[str, ...]
    label: str | None
    chosen: dict[str, float]
    converged: bool
    _columns: Columns | None
    _scaling: Scaling
    _labels: Labels
    _params: Params
    _curvature: np.ndarray | None
    _neural: Neural | None = None
    _ranges: Ranges | None = None
    updates: int | None = 0

    def __repr__(self) -> str:
        return f"Model(arm={self.arm!r}, loss={self.loss!r}, {count(len(self.stages), 'stage')})"

    @property
    def loss(self) -> str:
        """Its name."""
        return self._labels.loss

    @property
    def classes(self) -> np.ndarray | None:
        """In the order of `predict_proba`'s columns. None for a regression."""
        return self._labels.classes

    @property
    def feature_names(self) -> list[str]:
        """The rows of `coefficients`. A category is named as in `weather=rain`."""
        return self._columns.names if self._columns else list(unnamed(len(self._scaling.scale)))

    @property
    def coefficients(self) -> np.ndarray:
        """A linear model's, (features, outputs), in the units of the raw features and labels."""
        return self._unscaled()[1:]

    @property
    def intercept(self) -> np.ndarray:
        """(outputs,), to go with `coefficients`."""
        return self._unscaled()[0]

    def predict(self, x: Any, *, read_options: ReadOptions = None, trust: Sequence[str] = ()) -> np.ndarray:
        """A number or a class for each row. `read_options` and `trust` are as in `cl.compare_table`."""
        return self._predictions(_warned(*self._trusting(trust)._scores(self._read(x, read_options))))

    def predict_proba(
        self, x: Any, *, read_options: ReadOptions = None, trust: Sequence[str] = ()
    ) -> np.ndarray:
        """(rows, classes), for the logistic and softmax losses."""
        return self._labels.probabilities(
            _warned(*self._trusting(trust)._scores(self._read(x, read_options)))
        )

    def update(
        self,
        x: Any,
        y: ArrayLike | None = None,
        *,
        anchor: str | None = None,
        name: str | None = None,
        read_options: ReadOptions = None,
        where: Where = None,
        trust: Sequence[str] = (),
    ) -> "Model":
        """A new model, trained on one more stage without the old rows. This one is left as it is.

        The scaling stays as it was. New categories get weights of their own.

        Args:
            x: The stage's features, or its table with the label's column.
            y: The labels, for arrays.
            anchor: "plain", "rescaled" or "curvature". None takes the curvature anchor if the model keeps
                its curvature, the plain one after the `curriculum` arm and for a network, and otherwise the
                rescaled one.
            name: The stage's name.
            read_options: As in `cl.compare_table`.
            where: As in `cl.compare_table`, from now on. None keeps the model's own, and `[]` takes all rows.
            trust: As in `cl.compare_table`, beside the columns that the model already trusts.
        """
        rows = self._read(x, read_options, True)
        return _warned(*self._trusting(trust)._limited(rows, where)._updated(rows, y, anchor, name))

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write one JSON file, with a format version. A failure leaves any file of that name as it was.

        Only `force` replaces a model that has been updated with a stage that this one lacks.
        """
        if not force:
            file.check_replaceable(path, self.stages, self.updates)
        file.write(path, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: object = None) -> "Model":
        """Read a saved model. The file holds data only, so loading it runs no code.

        A network that was trained with `model=` therefore needs that same `model` here.
        """
        return cls(**file.read(path, model))

    def _read(self, x: Any, options: ReadOptions, labelled: bool = False) -> Any:
        """A table, if the model takes one."""
        if self._columns is None or (self.label is None and not is_file(x) and not options):
            return x
        return inputs.read_rows(x, self._columns, labelled, options or {})

    @property
    def _numbers(self) -> Sequence[str]:
        """The names of the columns of numbers."""
        return self._columns.numbers if self._columns else self.feature_names

    def _trusting(self, trust: Sequence[str]) -> "Model":
        if self._ranges is None or not (names := listed(trust)):
            return self
        categories = [each.name for each in self._columns.categories] if self._columns else []
        check_trusted(names, [*self._numbers, *categories, self.label or LABEL])
        return dataclasses.replace(
            self, _ranges=self._ranges._replace(trusted=(*self._ranges.trusted, *names))
        )

    def _limited(self, x: "Table", where: Where) -> "Model":
        if where is None:
            return self
        if self._columns is None or self.label is None:
            raise ValueError("This model was trained on arrays, so it takes no where. Pass only its rows.")
        conditions = tuple((x.find(name), sign, value) for name, sign, value in read_conditions(x, where))
        return dataclasses.replace(self, _columns=self._columns._replace(where=conditions))

    def _without_codes(self, features: Features, notes: list[str]) -> Features:
        return features._replace(
            numbers=inputs.without_codes(features.numbers, self._numbers, self._ranges, notes)
        )

    def _unscaled(self) -> np.ndarray:
        if self._neural is not None:
            raise ValueError("A network has no coefficients. Leave out hidden and model for a linear one.")
        raw = self._scaling._replace(centre=np.zeros(1), scale=np.ones(1))
        params = self._scaling.translate(self._params.astype(float), raw)
        if self.classes is None:
            params *= self._labels.scale
            params[0] += self._labels.centre
        return params

    def _predictions(self, scores: np.ndarray) -> np.ndarray:
        raw = self._labels.decode(scores)
        if self.classes is not None:
            return self.classes[raw]
        return raw[:, 0] if raw.shape[1] == 1 else raw

    def _scores(self, x: Any) -> tuple[np.ndarray, list[str]]:
        """The outputs for what `_read` gave, and notes on the rows."""
        if self._columns is None or not is_file(x):
            features, notes = self._array_features(x), list[str]()
        else:
            features, notes = self._columns.read(x, np.arange(len(x)))
            notes += inputs.beyond_conditions(x, self._columns)
        features = self._without_codes(features, notes)
        encoded = (
            self._scaling.encode(features, rows) for rows in features.blocks(np.arange(len(features.codes)))
        )
        if self._neural is None:
            return np.concatenate([block @ self._params.astype(float) for block in encoded]), notes
        task = make_task(self._neural, self._labels, features.width - 1)
        return np.concatenate([outputs(task, self._params, block) for block in encoded]), notes

    def _array_features(self, x: Any) -> Features:
        if is_file(x):
            raise ValueError("This model was trained on arrays, not on a table. Pass arrays, in Python.")
        matrix, width = (
            check_features(by_name(x, self._columns and self._columns.numbers)),
            len(self._scaling.scale),
        )
        if matrix.shape[1] != width:
            raise ValueError(f"x has {matrix.shape[1]} features. Pass {width}, as in training.")
        return Features.of_numbers(matrix)

    def _updated(
        self, x: Any, y: ArrayLike | None, anchor: str | None, name: str | None
    ) -> tuple["Model", list[str]]:
        plain = self.arm == "curriculum" or self._neural is not None
        usual = "curvature" if self._curvature is not None else "plain" if plain else "rescaled"
        if (arm := _ANCHORS.get(anchor or usual)) is None:
            raise ValueError(f"Unknown anchor {anchor!r}. Choose one of: {', '.join(_ANCHORS)}.")
        if self._neural is not None and arm != "curriculum":
            raise ValueError(f"The {anchor} anchor is for linear models. A network takes the plain one.")
        columns, features, values, ties, notes = self._stage(x, y)
        features = self._without_codes(features, notes)
        check_size(features.width, len(values), 1)
        if arm == "curvature" and (
            self._curvature is None or not curvature_size(self._labels, features.width)
        ):
            if anchor is not None:
                raise ValueError(
                    "Only models of the curvature, pooled and recency_pooled arms keep their curvature, up "
                    f"to a side of {MAX_CURVATURE_SIZE:,}. Use the rescaled or the plain anchor."
                )
            arm = "rescaled"  # New categories have made it too large.

        rows = np.arange(len(values))
        data = Data(features, self._labels.raw(values), self._labels, {"": rows}, True, *ties)
        if self.classes is not None and np.ptp(data.y) == 0:
            raise ValueError(
                f"The stage has one class only, {self.classes.tolist()[data.y[0]]!r}, and the new model "
                "would predict little else. Wait for rows of another class, and update with them all."
            )
        clues = column_clues(columns, features) if columns else feature_clues(features, self._numbers)
        if self._ranges is not None:
            check_leaks(data, clues, self._ranges.trusted, "Correct that in the new rows.")
        if data.groups is None and data.times is None and alike_in_file(data, clues):
            data = data._replace(groups=blocks(data, rows))  # Its own neighbours must not validate a fit.
        if self._labels.metric.task is None and not self._labels.metric.steers:
            notes.append("The file does not hold your own metric, so this stage was tuned by its loss.")
        drawn = draw(data, [rows], np.random.default_rng(0), scaling=self._scaling)
        start = self._start(columns, padded_width(features.width), arm == "curvature")
        (trained,) = trainer(data, self._neural, [drawn], start=start, alone=True)(arm)
        stages = (*self.stages, str(len(self.stages)) if name is None else str(name))
        model = _model(arm, trained, drawn, features.width, stages, self.label, columns, self._neural)
        ranges = self._ranges and self._ranges.widened(Ranges.of(data))
        return dataclasses.replace(model, _ranges=ranges, updates=(self.updates or 0) + 1), notes

    def _stage(
        self, x: Any, y: ArrayLike | None
    ) -> tuple[Columns | None, Features, np.ndarray, Ties, list[str]]:
        """The columns, the features, the labels, the groups and times, and notes."""
        notes = list[str]()

        def labelled(values: np.ndarray, offered: int) -> np.ndarray:
            kept = inputs.real_labels(values, self.label or LABEL, self._ranges, notes)
            if (left := int(kept.sum())) < MIN_ROWS:
                raise ValueError(f"The stage has too few labelled rows: {left}. Give it {MIN_ROWS} or more.")
            notes.extend([f"Dropped {count(offered - left, 'row')} with no label."] * (left < offered))
            return kept

        if self._columns is None or self.label is None:
            if y is None:
                raise ValueError("This model was trained on arrays, so it needs the labels. Pass y.")
            numbers = self._array_features(x).numbers
            kept = labelled(values := check_labels(y, len(numbers)), len(numbers))
            return self._columns, Features.of_numbers(numbers[kept]), values[kept], (None, None), notes
        if y is not None:
            raise ValueError(f"This model takes its labels from the column {self.label!r}. Leave y out.")
        kind = "f" if self.classes is None else self.classes.dtype.kind
        text = kind in "UO" or (kind == "b" and x.kind(self.label) == "text")
        offered = inputs.rows_to_learn(x, self._columns, notes)
        values, rows = read_label(x, self.label, offered, text)
        rows = rows[kept := labelled(values, len(offered))]
        fixed = self._neural is not None and self._neural.hidden is None  # A user's model has its own width.
        columns = self._columns if fixed else self._columns.grown(x, rows)
        features, filled = columns.read(x, rows)
        return columns, features, values[kept], inputs.ties_of(x, columns, rows), notes + filled

    def _start(self, columns: Columns | None, width: int, curved: bool) -> Fitted:
        """The parameters, laid out for columns that may have gained categories."""
        places = np.arange(1 + len(self.feature_names))
        if columns and self._columns:
            first = 1 + len(columns.scaled)
            for old, new in zip(self._columns.categories, columns.categories, strict=True):
                first += len(old.levels)
                places[first:] += len(new.levels) - len(old.levels)
        if self._neural is not None:
            wide = len(columns.names) if columns else len(places) - 1
            return Fitted.given(widened(self._params, places[1:] - 1, wide))
        params = np.zeros((width, self._params.shape[1]), float_type())
        params[places] = self._params
        if not curved or self._curvature is None:
            return Fitted.given(params)
        each = len(self._curvature) // len(places)
        places = (each * places[:, None] + np.arange(each)).ravel()
        curvature = np.zeros((width * each, width * each), float_type())
        curvature[np.ix_(places, places)] = self._curvature
        return Fitted.given(params)._replace(curvature=curvature)


def _warned(value: T, notes: list[str]) -> T:
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return value


def check_arm(arm: str, loss: str | None = None, neural: bool = False) -> str:
    if neural and arm in ("rescaled", "curvature"):
        raise ValueError(
            f"The {arm} arm is for linear models. For a network, use curriculum or recency_pooled."
        )
    if arm == "curvature" and loss is not None and not isinstance(get_loss(loss), SmoothLoss):
        raise ValueError(f"The curvature arm needs a smooth loss, and {loss} is not. Use recency_pooled.")
    if arm not in MODEL_ARMS:
        raise ValueError(f"There is no model for an arm {arm!r}. Choose one of: {', '.join(MODEL_ARMS)}.")
    return arm


def fit_model(
    data: Data,
    arm: str,
    label: str | None = None,
    columns: Columns | None = None,
    neural: Neural | None = None,
    ranges: Ranges | None = None,
) -> Model:
    """Train an arm on all the rows. Without `ranges`, the model takes all later rows as they are."""
    width, stages = data.features.width, list(data.stages.values())
    check_size(width, sum(map(len, stages)), len(stages))
    curved = neural is None and curvature_size(data.labels, width)
    if check_arm(arm, neural=neural is not None) == "curvature" and not curved:
        raise ValueError(
            f"The curvature arm needs a smooth loss and a matrix of side at most {MAX_CURVATURE_SIZE:,}. "
            "Use recency_pooled, which does the same with the old rows."
        )
    drawn = draw(data, stages, np.random.default_rng(0))
    # With one stage there is no source to use.
    method = arm if len(stages) > 1 or arm == "constant" else "pooled"
    (trained,) = trainer(data, neural, [drawn], alone=True)(method)
    if curved and arm in ("curvature", "pooled", "recency_pooled") and trained.fit.curvature is None:
        rows = aged(drawn, trained.chosen.get("decay", 1.0))
        curvature = np.asarray(summed_hessian(get_loss(data.labels.loss), rows, trained.fit.params))
        trained = trained._replace(fit=trained.fit._replace(curvature=curvature))
    neural = None if arm == "constant" else neural
    model = _model(arm, trained, drawn, width, tuple(data.stages), label, columns, neural)
    return dataclasses.replace(model, _ranges=ranges)


def _model(
    arm: str,
    trained: Trained,
    drawn: Draw,
    width: int,
    stages: tuple[str, ...],
    label: str | None,
    columns: Columns | None,
    neural: Neural | None,
) -> Model:
    params, curvature = jax.tree.map(np.array, trained.fit.params), trained.fit.curvature
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise ValueError("Training overflowed. Look for labels or features of wildly different sizes.")
    if curvature is not None:
        side = len(curvature) // len(params) * width
        curvature = np.array(curvature[:side, :side])
    facts = arm, stages, label, trained.chosen, bool(trained.fit.converged), columns
    scaling = trained.scaling or drawn.scaling
    return Model(*facts, scaling, drawn.labels, params if neural else params[:width], curvature, neural)
