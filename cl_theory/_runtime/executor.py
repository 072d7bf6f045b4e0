"""Many independent items, a chunk at a time, on every core and device."""

import functools
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import jax

from cl_theory._core.padding import round_up
from cl_theory._runtime import sharding
from cl_theory._runtime.sharding import Devices
from cl_theory._runtime.threads import cores, with_this_threads_settings

_ASSUMED_CACHE = 1 << 20
_MAX_ACCELERATOR_CHUNK = 16_384
_COPIES_ON_ACCELERATOR = 64  # It holds two chunks, each with its temporary arrays.


@functools.cache
def cache_bytes() -> int:
    """One core's second-level cache."""
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip("K\n")) << 10
    except (OSError, ValueError):
        return _ASSUMED_CACHE


def fitting(item_bytes: int, items: int, devices: Devices, limit: int) -> int:
    """How many items of this size to vectorise on a device, to fit a core's cache or an accelerator's memory.

    It is a power of two, which lets work of similar size share compiled programs. On a CPU it ignores the
    number of items, so that this cannot move a result. An accelerator's chunk is too large for a few to fill.
    """
    if sharding.on_cpu(devices):
        room = cache_bytes()
    else:
        room = sharding.memory(devices) // _COPIES_ON_ACCELERATOR
        limit = min(limit, _MAX_ACCELERATOR_CHUNK, 2 * max(-(-items // len(devices)), 32) - 1)
    return 1 << (int(max(min(room // max(item_bytes, 1), limit), 1)).bit_length() - 1)


def capped(chunk_size: int, items: int, devices: Devices) -> int:
    """A user's chunk size, or if there are few items, the power of two that holds them."""
    return min(int(chunk_size), round_up(max(-(-items // len(devices)), 1), 1))


class Executor:
    """Deals out the positions up to `total`, `size` for each device at a time.

    XLA spreads one program of small steps poorly over a CPU's cores, so each core runs its own chunks. On an
    accelerator, a second thread prepares one chunk while the other runs.
    """

    def __init__(self, total: int, size: int, devices: Devices, spare: int = 0) -> None:
        """`spare` adds threads on a CPU, or leaves cores free."""
        threads = max((cores() + spare) // len(devices), 1) if sharding.on_cpu(devices) else 2
        self._size, self._devices, self._lock = size, len(devices), threading.Lock()
        self._threads = min(threads, -(-total // (size * len(devices))))
        self._waiting = [range(total)] if total else []
        self.stopping = threading.Event()  # Long work may look at this, to end early on an error or Ctrl-C.

    def run(self, work: Callable[[range, int], None]) -> None:
        """Call `work` with each chunk's positions, and the length that it must fill them up to.

        That length does not shrink for the last chunk, so all run through the same compiled programs. A chunk
        that runs out of memory is dealt again in halves.
        """

        def serve() -> None:
            while not self.stopping.is_set() and (taken := self._take()) is not None:
                try:
                    work(*taken)
                except Exception as error:
                    if not sharding.is_out_of_memory(error):
                        raise
                    self._halve(*taken)

        if self._threads <= 1:
            with jax.set_mesh(None):  # The chunks go to our own devices, whatever mesh the caller has.
                serve()
            return
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                futures = [pool.submit(with_this_threads_settings(serve)) for _ in range(self._threads)]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                self.stopping.set()

    def _take(self) -> tuple[range, int] | None:
        with self._lock:
            if not self._waiting:
                return None
            length, first = self._size * self._devices, self._waiting.pop()
            self._waiting += [first[length:]] if first[length:] else []
            return first[:length], length

    def _halve(self, positions: range, length: int) -> None:
        half = length // self._devices // 2
        if not half:
            raise MemoryError(
                "Even one run does not fit in the device's memory. Use fewer examples or features."
            ) from None
        with self._lock:
            if half < self._size:
                self._size = half
                warnings.warn(
                    f"The memory ran out. Going on with chunk_size={half}.", RuntimeWarning, stacklevel=2
                )
            self._waiting.append(positions)
