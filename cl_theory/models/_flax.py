"""Flax models as pure functions of three dictionaries: trainable weights, state, and frozen weights."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.nnx.filterlib import Filter
from jax import Array
from jax.tree_util import Partial

Collection = dict[Any, Any]
Collections = tuple[Collection, Collection]
# The usual names of a mode switch, and each one's value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_NOT_STORED = nnx.Any(nnx.RngState, nnx.Intermediate)
_FROZEN: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class NnxModel:
    """A module's graph in each mode. Its random streams are no part of its state: each call seeds them."""

    # A graph has no hash if its module holds, say, a plain dataclass of settings.
    training: nnx.GraphDef = dataclasses.field(hash=False)
    evaluating: nnx.GraphDef = dataclasses.field(hash=False)
    streams: tuple[
        tuple[tuple[Hashable, ...], tuple[int, ...], jnp.dtype], ...
    ]  # The path, shape and dtype of each.
    trainable: Filter
    make: Callable[..., nnx.Module] | None
    fixed: tuple[tuple[Hashable, ...], ...] = ()  # The paths of the statistics that training leaves alone.

    def init(self, key: Array, x: Array) -> Collections:
        assert self.make is not None
        return _variables(_make(self.make, key), self.trainable)[:2]

    def module(
        self, trainable: Collection, state: Collection, frozen: Collection, key: Array | None = None
    ) -> nnx.Module:
        seed, streams = jax.random.key(0) if key is None else key, {}
        for number, (path, shape, dtype) in enumerate(self.streams):
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                streams[path] = jax.random.split(jax.random.fold_in(seed, number), shape)
            else:
                streams[path] = jnp.zeros(shape, dtype)
        graph = self.evaluating if key is None else self.training
        return nnx.merge(
            graph, trainable, state, frozen, nnx.traversals.unflatten_mapping(streams), copy=True
        )

    def apply(
        self, trainable: Collection, state: Collection, frozen: Collection, x: Array, key: Array | None
    ) -> tuple[Array, Collection]:
        """The output and the new state: in training mode if there is a key, else in evaluation mode."""
        module: Any = self.module(trainable, state, frozen, key)
        names = inspect.signature(module.__call__).parameters
        options: dict[str, Any] = _mode(names, key is not None)
        if "rngs" in names:
            options["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, len(self.streams)))
        output = module(x, **options)
        if key is None:
            return output, state
        # A frozen layer may be told to update by its caller.
        before, after = map(nnx.traversals.flatten_mapping, (state, _variables(module, self.trainable)[1]))
        return output, nnx.traversals.unflatten_mapping(after | {path: before[path] for path in self.fixed})


@dataclasses.dataclass(frozen=True)
class LinenModel:
    """The collection "params" is trained, and the others are state."""

    definition: Any = dataclasses.field(hash=False)  # One with a list among its fields has no hash.

    def init(self, key: Array, x: Array) -> Collections:
        module, options = self._in_mode(False)
        made = module.init(key, x, **options)
        state = {name: each for name, each in made.items() if name == "params" or not _is_sown(each)}
        return state.pop("params", {}), state

    def module(self, trainable: Collection, state: Collection, frozen: Collection) -> linen.Module:
        return self._in_mode(False)[0].bind({"params": trainable, **state})

    def apply(
        self, trainable: Collection, state: Collection, frozen: Collection, x: Array, key: Array | None
    ) -> tuple[Array, Collection]:
        """The output and the new state: in training mode if there is a key, else in evaluation mode."""
        (module, options), variables = self._in_mode(key is not None), {"params": trainable, **state}
        if key is None:
            return module.apply(variables, x, **options), state
        # Any stream falls back on "params", but a lifted vmap or scan splits only the streams that it names.
        return module.apply(
            variables, x, rngs={"params": key, "dropout": key}, mutable=list(state), **options
        )

    def _in_mode(self, training: bool) -> tuple[Any, dict[str, bool]]:
        options = _mode(inspect.signature(type(self.definition).__call__).parameters, training)
        fields = [field.name for field in dataclasses.fields(self.definition) if field.name not in options]
        return self.definition.clone(**_mode(fields, training)), options


def adapt(
    model: Any, trainable: Filter = None, update_frozen: bool = False
) -> tuple[NnxModel | LinenModel, Collections | None, Collection]:
    """A model's pure form, its variables if it is already built, and its frozen weights."""
    if isinstance(model, linen.Module):
        if trainable is not None:
            raise ValueError(
                "trainable= takes an NNX filter. For a linen model, freeze with optax.partition."
            )
        return LinenModel(model), None, {}
    trainable = nnx.Param if trainable is None else trainable
    if isinstance(model, nnx.Module):
        *variables, frozen = _variables(model, trainable)
        return (
            _describe(nnx.clone(model), trainable, None, update_frozen),
            (variables[0], variables[1]),
            frozen,
        )
    described, frozen_paths, cause = [], [], ""

    def describe() -> None:
        # Within the trace, since a graph takes the mere shapes of a layer's plain arrays for settings.
        if isinstance(built := _make(model, jax.random.key(0)), nnx.Module):
            described.append(_describe(built, trainable, model, update_frozen))
            frozen_paths.extend(_paths(built, _frozen(trainable)))

    try:
        jax.eval_shape(describe)
    except TypeError as error:
        cause = f" Calling it with rngs failed: {error}." if callable(model) else ""
    if not described:
        raise ValueError(
            f"{model!r} is not a Flax model.{cause} Pass a linen module, an NNX module, or a function that "
            "builds one, such as lambda rngs: cl.models.MLP([784, 100, 10], rngs=rngs)."
        )
    return described[0], None, _frozen_weights(model, frozen_paths)


def _frozen_weights(make: Callable[..., nnx.Module], paths: list[tuple[Hashable, ...]]) -> Collection:
    """Those of the model that a fixed key makes. All the tasks of one model share them."""
    found = {path: _FROZEN.get((make, path)) for path in paths}
    if any(leaf is None for leaf in found.values()):
        with jax.core.eval_context():
            built = nnx.traversals.flatten_mapping(
                nnx.to_pure_dict(nnx.state(_make(make, jax.random.key(0))))
            )
            found = {path: _FROZEN.setdefault((make, path), jnp.asarray(built[path])) for path in paths}
    return nnx.traversals.unflatten_mapping(found)


def evaluation_mode(module: nnx.Module | linen.Module) -> Partial:
    """A module's forward pass, with no dropout and no update of its statistics, as a pytree."""
    if isinstance(module, nnx.Module):
        return Partial(_forward(adapt(module)[0]), _variables(module, nnx.Param))
    if module.scope is None:
        raise ValueError("This linen module has no weights. Pass module.bind(variables).")
    definition, collections = module.unbind()
    state = dict(collections)
    return Partial(_forward(LinenModel(definition)), (state.pop("params", {}), state, {}))


@functools.lru_cache(maxsize=64)
def _forward(
    model: NnxModel | LinenModel,
) -> Callable[[tuple[Collection, Collection, Collection], Array], Array]:
    """One function for equal models, so that they share compiled programs."""
    return lambda variables, x: model.apply(*variables, x, None)[0]


def _make(make: Callable[..., nnx.Module], key: Array) -> nnx.Module:
    renamed = inspect.isfunction(make) and "rngs" not in inspect.signature(make).parameters
    return make(nnx.Rngs(key)) if renamed else make(rngs=nnx.Rngs(key))


def _describe(
    module: nnx.Module, trainable: Filter, make: Callable[..., nnx.Module] | None, update_frozen: bool
) -> NnxModel:
    nnx.pop(module, nnx.Intermediate)
    module.train()
    frozen = _paths(module, _frozen(trainable))
    statistics = [] if update_frozen or not frozen else _frozen_statistics(module, trainable)
    owners = {path[:-1] for path in statistics}
    for path, layer in nnx.iter_graph(module):
        if path in owners and hasattr(layer, "use_running_average"):
            layer.use_running_average = True
    training = nnx.graphdef(module)
    module.eval()
    flat = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(module, nnx.RngState)))
    streams = tuple((path, leaf.shape, leaf.dtype) for path, leaf in flat.items())
    return NnxModel(training, nnx.graphdef(module), streams, trainable, make, tuple(statistics))


def _frozen(trainable: nnx.filterlib.Filter) -> nnx.All:
    return nnx.All(nnx.Param, nnx.Not(trainable))


def _paths(module: nnx.Module, wanted: nnx.filterlib.Filter) -> list[tuple[Hashable, ...]]:
    return list(nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(module, wanted))))


def _frozen_statistics(module: nnx.Module, trainable: nnx.filterlib.Filter) -> list[tuple[Hashable, ...]]:
    """Those of a layer that trains none of its weights. One that has no weights goes by what holds it."""
    weights, trained = _paths(module, nnx.Param), set(_paths(module, trainable))

    def is_frozen(owner: tuple[Hashable, ...]) -> bool:
        own = [path for path in weights if path[: len(owner)] == owner]
        return trained.isdisjoint(own) if own else is_frozen(owner[:-1])

    return [path for path in _paths(module, nnx.BatchStat) if path not in trained and is_frozen(path[:-1])]


def _is_sown(collection: object) -> bool:
    """`sow` appends to a tuple at each call, so its collection is a log and cannot be carried as state."""
    entries = jax.tree.leaves(collection, is_leaf=lambda entry: type(entry) is tuple)
    return bool(entries) and all(type(entry) is tuple for entry in entries)


def _variables(
    module: nnx.Module, trainable: nnx.filterlib.Filter
) -> tuple[Collection, Collection, Collection]:
    _, trained, frozen, rest = nnx.state(module, _NOT_STORED, trainable, nnx.Param, ...)
    return nnx.to_pure_dict(trained), nnx.to_pure_dict(rest), nnx.to_pure_dict(frozen)


def _mode(names: Iterable[str], training: bool) -> dict[str, bool]:
    return {name: value == training for name, value in _SWITCHES.items() if name in names}
