"""Several processes on `jax.distributed`. They work apart, and meet only in JAX's own collectives."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from cl_theory._core import checks

T = TypeVar("T")
_NEVER = 2 * 10**6  # Seconds. As milliseconds it still fits 32 bits.
_WORKING, _DONE, _FAILED = range(3)
_MEETINGS = itertools.count()


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    *,
    timeout: float = 300.0,
    **options: Any,
) -> None:
    """`jax.distributed.initialize`, but a coordinator that does not answer raises in place of aborting.

    Call it on every process, before anything else uses JAX. Under Slurm, Open MPI or on a TPU pod, JAX finds
    the first three arguments by itself.

    Args:
        coordinator: The host:port at which process 0 listens.
        processes: Their number.
        process: This one's index.
        timeout: Seconds to wait for all of them to arrive.
        **options: Further arguments of `jax.distributed.initialize`.

    Example:
        >>> cl.connect("node1:29500", processes=2, process=0)  # doctest: +SKIP
    """
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdigit() or not 0 < int(port) < 2**16:
            raise ValueError(
                f"The coordinator is {coordinator!r}. Give process 0's host:port, as in node1:29500."
            )
        if host in ("127.0.0.1", "localhost"):
            options.setdefault(
                "coordinator_bind_address", f"127.0.0.1:{port}"
            )  # JAX's default is everywhere.
    seconds, joined = float(checks.size("timeout", timeout)), Future[None]()

    def join() -> None:
        try:
            jax.distributed.initialize(
                coordinator, processes, process, initialization_timeout=_NEVER, **options
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    # That service makes a process ignore SIGTERM, for a shared checkpoint that a store has no need of.
    jax.config.update("jax_enable_preemption_service", False)
    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(seconds)
    except TimeoutError:
        where = f" at {coordinator}" if coordinator else ""
        raise TimeoutError(
            f"The coordinator{where} did not answer within {seconds:g} s, or not every process reached it. "
            "Check that process 0 runs on that host, that its port is open and not behind a proxy, and "
            "that all the processes were started. Then start them again."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"The processes could not connect: {error} Outside a cluster that JAX knows, give the "
            "coordinator, the number of processes and this one's index, and connect before anything else "
            "uses JAX."
        ) from None


def gather(value: np.ndarray) -> np.ndarray:
    """Every process's value, stacked. All must call this, with one shape."""
    if jax.process_count() == 1:
        return value[None]
    try:
        spread, collect = _collective()
        return np.asarray(collect(jax.make_array_from_process_local_data(spread, value[None])))
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(
            "Another process of this sweep has died, or cannot be reached. Start them all again: with a "
            "store, only what is missing is computed."
        ) from error


def gather_bytes(value: bytes) -> list[bytes]:
    """Every process's, of any length."""
    lengths = gather(np.array(len(value), np.int32))
    rows = gather(np.frombuffer(value.ljust(int(lengths.max())), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


@functools.cache
def _collective() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """Over one device of each process, so that hosts may have unequal numbers of them."""
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("hosts",), axis_types=(AxisType.Auto,))
    collect = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, jax.P()))
    return NamedSharding(mesh, jax.P("hosts")), collect


def meet() -> None:
    """Wait for every process, however late. A first collective would wait only 30 s."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost

        multihost.get_barrier_sync_fn()(key=f"cl-theory-{next(_MEETINGS)}", timeout_ms=1000 * _NEVER)


def together(work: Callable[[], T]) -> T:
    """Do `work` on every process. If it fails on one it fails on all, so that none is left waiting."""
    if jax.process_count() == 1:
        return work()
    own, states = Future[int](), Future[np.ndarray]()

    def keep_in_touch() -> None:
        # A CPU's collective gives up after 30 minutes. An accelerator's does not, and would hold its work up.
        pause = 1 if jax.default_backend() == "cpu" else None
        try:
            while not states.done():
                now = gather(np.array(own.result() if wait([own], pause).done else _WORKING, np.int32))
                if _WORKING not in now:
                    states.set_result(now)
        except Exception as error:
            states.set_exception(error)

    threading.Thread(target=keep_in_touch, daemon=True).start()
    try:
        result = work()
    except Exception:
        own.set_result(_FAILED)
        states.result()
        raise
    own.set_result(_DONE)
    if (failed := states.result() == _FAILED).any():
        raise ChildProcessError(
            f"Process {failed.argmax()} of this sweep failed. Its own output has the cause."
        )
    return result


def own_share(values: np.ndarray) -> np.ndarray:
    return np.array_split(values, jax.process_count())[jax.process_index()]


def joined_shares(share: np.ndarray, total: int, axis: int) -> np.ndarray:
    """The results of every process's `own_share` of `total` items, in order."""
    if jax.process_count() == 1:
        return share
    sizes = [len(part) for part in np.array_split(np.empty(total, bool), jax.process_count())]
    padding = [(0, sizes[0] - size if dim == axis else 0) for dim, size in enumerate(share.shape)]
    shares = gather(np.pad(share, padding))
    return np.concatenate(
        [part.take(range(size), axis) for part, size in zip(shares, sizes, strict=True)], axis
    )
