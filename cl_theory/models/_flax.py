"""Flax models as pure functions of two dictionaries: the trainable parameters, and all other state."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array
from jax.tree_util import Partial

Collections = tuple[dict[Any, Any], dict[Any, Any]]
# The usual names of a mode switch, and each one's value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_NOT_STORED = nnx.Any(nnx.RngState, nnx.Intermediate)


@dataclasses.dataclass(frozen=True)
class NnxModel:
    """A module's graph in each mode. Its random streams are no part of its state: each call seeds them."""

    # A graph has no hash if its module holds, say, a plain dataclass of settings.
    training: Any = dataclasses.field(hash=False)
    evaluating: Any = dataclasses.field(hash=False)
    streams: tuple[tuple[tuple[Any, ...], tuple[int, ...], Any], ...]  # The path, shape and dtype of each.
    trainable: Any
    make: Callable[..., nnx.Module] | None

    def init(self, key: Array, x: Array) -> Collections:
        assert self.make is not None
        return _variables(_make(self.make, key), self.trainable)

    def module(self, trainable: Any, state: Any, key: Array | None = None) -> nnx.Module:
        seed, streams = jax.random.key(0) if key is None else key, {}
        for number, (path, shape, dtype) in enumerate(self.streams):
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                streams[path] = jax.random.split(jax.random.fold_in(seed, number), shape)
            else:
                streams[path] = jnp.zeros(shape, dtype)
        graph = self.evaluating if key is None else self.training
        return nnx.merge(graph, trainable, state, nnx.traversals.unflatten_mapping(streams), copy=True)

    def apply(self, trainable: Any, state: Any, x: Array, key: Array | None) -> tuple[Array, Any]:
        """The output and the new state: in training mode if there is a key, else in evaluation mode."""
        module: Any = self.module(trainable, state, key)
        names = inspect.signature(module.__call__).parameters
        options: dict[str, Any] = _mode(names, key is not None)
        if "rngs" in names:
            options["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, len(self.streams)))
        output = module(x, **options)
        return output, state if key is None else _variables(module, self.trainable)[1]


@dataclasses.dataclass(frozen=True)
class LinenModel:
    """The collection "params" is trained, and the others are state."""

    definition: Any = dataclasses.field(hash=False)  # One with a list among its fields has no hash.

    def init(self, key: Array, x: Array) -> Collections:
        module, options = self._in_mode(False)
        state = dict(module.init(key, x, **options))
        return state.pop("params", {}), state

    def module(self, trainable: Any, state: Any) -> linen.Module:
        return self._in_mode(False)[0].bind({"params": trainable, **state})

    def apply(self, trainable: Any, state: Any, x: Array, key: Array | None) -> tuple[Array, Any]:
        """The output and the new state: in training mode if there is a key, else in evaluation mode."""
        (module, options), variables = self._in_mode(key is not None), {"params": trainable, **state}
        if key is None:
            return module.apply(variables, x, **options), state
        # A stream of any name, "dropout" included, falls back on this one.
        return module.apply(variables, x, rngs={"params": key}, mutable=list(state), **options)

    def _in_mode(self, training: bool) -> tuple[Any, dict[str, bool]]:
        options = _mode(inspect.signature(type(self.definition).__call__).parameters, training)
        fields = [field.name for field in dataclasses.fields(self.definition) if field.name not in options]
        return self.definition.clone(**_mode(fields, training)), options


def adapt(model: Any, trainable: Any = None) -> tuple[NnxModel | LinenModel, Collections | None]:
    """A model's pure form, and its variables if it is already built."""
    if isinstance(model, linen.Module):
        if trainable is not None:
            raise ValueError(
                "trainable= takes an NNX filter. For a linen model, freeze with optax.partition."
            )
        return LinenModel(model), None
    trainable = nnx.Param if trainable is None else trainable
    if isinstance(model, nnx.Module):
        return _describe(nnx.clone(model), trainable, None), _variables(model, trainable)
    try:
        built: Any = nnx.eval_shape(lambda: _make(model, jax.random.key(0)))
    except TypeError as error:
        built = error
    if not isinstance(built, nnx.Module):
        cause = (
            f" Calling it with rngs failed: {built}."
            if callable(model) and isinstance(built, TypeError)
            else ""
        )
        raise ValueError(
            f"{model!r} is not a Flax model.{cause} Pass a linen module, an NNX module, or a function that "
            "builds one, such as lambda rngs: cl.models.MLP([784, 100, 10], rngs=rngs)."
        )
    return _describe(built, trainable, model), None


def evaluation_mode(module: nnx.Module | linen.Module) -> Partial:
    """A module's forward pass, with no dropout and no update of its statistics, as a pytree."""
    if isinstance(module, nnx.Module):
        model, variables = adapt(module)
        return Partial(_forward(model), variables)
    if module.scope is None:
        raise ValueError("This linen module has no weights. Pass module.bind(variables).")
    definition, collections = module.unbind()
    state = dict(collections)
    return Partial(_forward(LinenModel(definition)), (state.pop("params", {}), state))


@functools.lru_cache(maxsize=64)
def _forward(model: NnxModel | LinenModel) -> Callable[[Collections, Array], Array]:
    """One function for equal models, so that they share compiled programs."""
    return lambda variables, x: model.apply(*variables, x, None)[0]


def _make(make: Any, key: Array) -> nnx.Module:
    renamed = inspect.isfunction(make) and "rngs" not in inspect.signature(make).parameters
    return make(nnx.Rngs(key)) if renamed else make(rngs=nnx.Rngs(key))


def _describe(module: nnx.Module, trainable: Any, make: Any) -> NnxModel:
    nnx.pop(module, nnx.Intermediate)
    module.train()
    training = nnx.graphdef(module)
    module.eval()
    flat = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(module, nnx.RngState)))
    streams = tuple((path, leaf.shape, leaf.dtype) for path, leaf in flat.items())
    return NnxModel(training, nnx.graphdef(module), streams, trainable, make)


def _variables(module: nnx.Module, trainable: Any) -> Collections:
    _, trained, rest = nnx.state(module, _NOT_STORED, trainable, ...)
    return nnx.to_pure_dict(trained), nnx.to_pure_dict(rest)


def _mode(names: Any, training: bool) -> dict[str, bool]:
    return {name: value == training for name, value in _SWITCHES.items() if name in names}
