"""What a task must offer."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.losses import Loss, SmoothLoss, get_loss
from cl_theory._core.parameters import Params, is_array
from cl_theory._core.programs import DRAWING, program
from cl_theory._core.pytree import signature, unchecked
from cl_theory.tasks._objective import Rows, is_linear

MAX_DIM = 10_000_000


class Score(NamedTuple):
    """How good some parameters are on a task. What the task cannot know is NaN.

    Attributes:
        error: The fraction misclassified, or the root mean squared error.
        risk: The expected loss.
        excess_risk: The risk less its minimum over all parameters.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]), noise=0.0)
        >>> print(*task.evaluate(jnp.zeros(2)))
        1.0 0.5 0.5
    """

    error: Array
    risk: Array
    excess_risk: Array


@runtime_checkable
class Task(Protocol):
    """A pytree with these members. Its leaves are the numbers that can change without compiling anew.

    The model is linear unless the task also has `predict(params, x)`; its parameters may then be any
    pytree. If training needs more than the loss of that prediction, `training_loss(params, x, y, key)`
    returns one loss a row and the parameters with their new state. For `cl.bounds` it may have the
    attributes `lipschitz`, `smoothness` and `optimal_loss`. If it is scored on a fixed set of rows, give it
    `score_rows(params)`, which returns a `RowScores`, so that intervals allow for those rows.

    Example:
        >>> @jax.tree_util.register_static
        ... class Mean:
        ...     loss = "squared"
        ...     def init(self, key):
        ...         return jnp.zeros(1)
        ...     def sample(self, key, n):
        ...         return jnp.ones((n, 1)), 3 + jax.random.normal(key, (n,))
        ...     def evaluate(self, params):
        ...         excess = (params[0] - 3) ** 2 / 2
        ...         return cl.tasks.Score(jnp.sqrt(2 * excess + 1), excess + 0.5, excess)
        >>> cl.Stage(Mean(), n=30).examples
        30
    """

    @property
    def loss(self) -> str | Loss:
        """The name of one of `cl.solve`'s losses, or one from `cl.losses`."""

    def init(self, key: Array) -> Params:
        """The first stage's anchor, which also gives the parameters' shape."""

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """n examples (x, y). With the same key, a smaller n must give a prefix of a larger one's."""

    def evaluate(self, params: Params) -> Score:
        """Score parameters on examples that were not trained on, or exactly."""


def check_task(task: Any) -> None:
    checks.member("task", task, Task, "cl.tasks.GaussianMixture(dim=10)")


def params_like(task: Task) -> Params:
    """The shapes and dtypes of the parameters."""
    return _shapes(signature(task), jax.dtypes.canonicalize_dtype(float), _init)


def input_size(task: Task) -> int:
    """The number of entries in one input."""
    if is_linear(task) and is_array(like := params_like(task)):
        return like.shape[0]
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(example_like(task)[0]))


def example_like(task: Task) -> tuple[Rows, Rows]:
    """The shapes and dtypes of a sample of one."""
    return _shapes(signature(task), jax.dtypes.canonicalize_dtype(float), _one_example)


def _init(task: Task) -> Params:
    return task.init(jax.random.key(0))


def _one_example(task: Task) -> tuple[Rows, Rows]:
    return task.sample(jax.random.key(0), 1)


@functools.lru_cache(maxsize=1024)
def _shapes(task_signature: Any, default_float: Any, function: Any) -> Any:
    structure, leaves = task_signature
    return jax.eval_shape(function, structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves]))


class Wrapper:
    """A task that takes its examples and its loss from another."""

    task: Task

    @property
    def loss(self) -> str | Loss:
        """The wrapped task's loss."""
        return self.task.loss


def rewrapped(wrapper: Wrapper, task: Task) -> Any:
    """The same wrapper around another task of the same shapes."""
    return unchecked(wrapper, task=task)


def check_wrappable(task: Task, wrapper: str) -> None:
    check_task(task)
    if isinstance(getattr(task, "tasks", None), tuple):
        raise ValueError(f"{wrapper} takes one task. Wrap each of the mixture's tasks, and then mix those.")


def innermost(task: Task) -> Task:
    """The task that the examples come from."""
    return innermost(task.task) if isinstance(task, Wrapper) else task


class Constants:
    """The constants of the theory, which follow from a task's loss and the size of its inputs."""

    if TYPE_CHECKING:

        @property
        def loss(self) -> str | Loss: ...

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        """The mean of ‖x‖², and its largest possible value."""
        raise NotImplementedError

    @property
    def lipschitz(self) -> Array:
        """ρ, the root mean square of the examples' Lipschitz constants. Infinite if they have none."""
        constant = get_loss(self.loss).lipschitz
        return jnp.asarray(constant) if constant == jnp.inf else constant * jnp.sqrt(self._input_squares()[0])

    @property
    def smoothness(self) -> Array:
        """H, the most curvature of any example's loss. Infinite if there is no such bound."""
        loss = get_loss(self.loss)
        return jnp.asarray(
            loss.smoothness * self._input_squares()[1] if isinstance(loss, SmoothLoss) else jnp.inf
        )


class FromNormals:
    """A task that makes each example from a row of standard normal draws. A sweep's tasks share those."""

    @property
    def _normals(self) -> int:
        """The draws in a row."""
        raise NotImplementedError

    def _examples(self, draws: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """n fresh examples (x, y). With the same key, a smaller n gives a prefix."""
        return self._examples(normal_rows(key, n, self._normals))


def frozen_in(tree: object) -> list[Array]:
    """The frozen weights of all the tasks in a pytree."""
    named = jax.tree_util.GetAttrKey("frozen")
    return [leaf for path, leaf in jax.tree.leaves_with_path(tree) if named in path]


def is_built_in(part: Any) -> bool:
    """Whether a task or a solver is wholly this package's code, and so is known to respect padding."""
    own = type(part).__module__.startswith("cl_theory.")
    inner = (part.task,) if isinstance(part, Wrapper) else getattr(part, "tasks", ())
    return own and all(map(is_built_in, inner))


@functools.partial(program, on_cpu=DRAWING, static_argnums=(1, 2))
def normal_rows(key: Array, n: int, width: int) -> Array:
    """Standard normal draws. Each row has its own key, so that it does not depend on n."""
    return jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), (width,)))(jnp.arange(n))


def with_innermost(task: Task, new: Task) -> Task:
    return rewrapped(task, with_innermost(task.task, new)) if isinstance(task, Wrapper) else new
