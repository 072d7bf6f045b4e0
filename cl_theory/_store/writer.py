"""Gather finished chunks into files, so that quick ones do not each cost a write."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from cl_theory._store.folder import Store
from cl_theory._store.layout import Arrays

_FILE_BYTES = 8 << 20
_SHORTEST_WAIT, _LONGEST_WAIT, _SHARE_OF_RUN = 0.25, 30.0, 0.01


@contextlib.contextmanager
def writer(store: Store) -> Iterator[Callable[[np.ndarray, np.ndarray, Arrays], None]]:
    """Give a function that any thread may call as `Store.add`. What waits is written on any exit.

    Results wait for at most 1% of the time that the job has run, which keeps a long one's files few.
    """
    lock, closed, began = threading.Lock(), threading.Event(), time.monotonic()
    waiting: list[tuple[np.ndarray, np.ndarray, Arrays]] = []
    failures: list[Exception] = []

    def flush() -> None:
        with lock:
            parts, waiting[:] = sorted(waiting, key=lambda part: part[0][0]), []
        if parts:
            seeds, failed, arrays = zip(*parts, strict=True)
            joined = {name: np.concatenate([each[name] for each in arrays], axis=1) for name in arrays[0]}
            store.add(np.concatenate(seeds), np.concatenate(failed), joined)

    def add(seeds: np.ndarray, failed: np.ndarray, arrays: Arrays) -> None:
        if failures:
            raise failures[0]
        with lock:
            waiting.append((seeds, failed, arrays))
            full = sum(len(part[0]) for part in waiting) * store.layout.bytes_a_seed >= _FILE_BYTES
        if full:
            flush()

    def tick() -> None:
        try:
            while not closed.wait(
                np.clip(_SHARE_OF_RUN * (time.monotonic() - began), _SHORTEST_WAIT, _LONGEST_WAIT)
            ):
                flush()
        except Exception as error:
            failures.append(error)

    timer = threading.Thread(target=tick, daemon=True)
    timer.start()
    try:
        yield add
    finally:
        closed.set()
        timer.join()
        flush()
    if failures:
        raise failures[0]
