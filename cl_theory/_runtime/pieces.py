"""Arrays moved between devices and a stream in small pieces, so that none is gathered or held twice."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, SingleDeviceSharding

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # A start and a stop on each axis.

_PIECE_BYTES = 2**22


class Layout:
    """Where each local device's shard lies in the array that is stored.

    That is the whole array, whatever its sharding. Only if other processes hold some of it alone is it this
    process's shards, joined along the first axis, and then `part` says which those are.
    """

    def __init__(self, shape: Shape, sharding: Sharding | None) -> None:
        self.shape = shape
        self.part: list[Box] = []
        self.boxes: dict[jax.Device, Box] = {}
        if sharding is None:
            return
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            self.boxes[device] = tuple(s.indices(n)[:2] for s, n in zip(index or (), shape, strict=True))
        held, shard = sorted(set(self.boxes.values())), sharding.shard_shape(shape)
        if len(held) * math.prod(shard) < math.prod(shape):
            rows, *others = shard
            self.shape, self.part = (len(held) * rows, *others), held
            places = {box: ((i * rows, (i + 1) * rows), *_whole(shard[1:])) for i, box in enumerate(held)}
            self.boxes = {device: places[box] for device, box in self.boxes.items()}

    def indices(self, dtype: np.dtype) -> Iterator[tuple[slice, ...]]:
        """Of the stored array's pieces."""
        return (_within(box, _whole(self.shape)) for box in _cut(self.shape, dtype))


def pieces(array: jax.Array | np.ndarray, layout: Layout) -> Iterator[np.ndarray]:
    """Copies of the stored array's pieces, in row-major order."""
    shards: dict[Box, jax.Array | np.ndarray] = {}
    if isinstance(array, jax.Array):
        for shard in array.addressable_shards:
            # NumPy sees a CPU's buffer where it lies, but would copy all of an accelerator's.
            on_host = shard.device.platform == "cpu"
            shards[layout.boxes[shard.device]] = np.asarray(shard.data) if on_host else shard.data
    else:
        shards[_whole(array.shape)] = array
    for box in _cut(layout.shape, array.dtype):
        piece = np.empty(_shape(box), array.dtype)
        for place, data in shards.items():
            if (common := _overlap(box, place)) is not None:
                with jax.set_mesh(None):
                    piece[_within(common, box)] = data[_within(common, place)]
        yield piece


def assemble(read: Callable[[Shape], np.ndarray], like: jax.ShapeDtypeStruct, layout: Layout) -> jax.Array:
    """The array whose pieces `read` gives in row-major order, in buffers that the devices own."""
    sharding, shards = like.sharding, {}
    # An array that is committed to the default device could not be used beside sharded ones.
    free = sharding == SingleDeviceSharding(jax.local_devices()[0])
    # Narrow floats go as integers, or XLA on a CPU would convert the whole shard for every piece.
    width = jnp.finfo(like.dtype).bits if jnp.issubdtype(like.dtype, jnp.floating) else None
    bits = np.dtype(f"uint{width}") if width in (8, 16) else like.dtype
    with jax.set_mesh(None):
        for box in _cut(layout.shape, like.dtype):
            piece = read(_shape(box))
            if like.weak_type and not like.shape:
                return jax.device_put(piece.item(), None if free else sharding)
            for device, place in layout.boxes.items():
                if (common := _overlap(box, place)) is None:
                    continue
                target = None if free else device
                values = np.asarray(piece[_within(common, box)])
                if common == place:
                    shards[device] = _owned(values, target)
                    continue
                if device not in shards:
                    shards[device] = jnp.zeros(_shape(place), like.dtype, device=target)
                starts = [start - origin for (start, _), (origin, _) in zip(common, place, strict=True)]
                # Without the wait, the pieces would pile up in a queue.
                shards[device] = _overwrite(shards[device], values.view(bits), starts).block_until_ready()
    if free:
        return shards.popitem()[1]
    return jax.make_array_from_single_device_arrays(like.shape, sharding, list(shards.values()))


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(shard: jax.Array, bits: jax.Array, starts: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard.view(bits.dtype), bits, starts).view(shard.dtype)


def _owned(values: np.ndarray, device: jax.Device | None) -> jax.Array:
    """A CPU may borrow NumPy's memory, which a donation could not reuse."""
    array = jax.device_put(values, device)
    if array.device.platform == "cpu" and array.unsafe_buffer_pointer() == values.ctypes.data:
        array = jax.device_put(array, may_alias=False)
    return array.block_until_ready()


def _cut(shape: Shape, dtype: np.dtype) -> Iterator[Box]:
    """Boxes that follow one another in row-major order."""
    if math.prod(shape) * dtype.itemsize <= _PIECE_BYTES or not shape:
        yield _whole(shape)
    elif rows := _PIECE_BYTES // (math.prod(shape[1:]) * dtype.itemsize):
        for start in range(0, shape[0], rows):
            yield ((start, min(start + rows, shape[0])), *_whole(shape[1:]))
    else:
        for row in range(shape[0]):
            yield from (((row, row + 1), *box) for box in _cut(shape[1:], dtype))


def _overlap(one: Box, other: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if common == other or all(start < stop for start, stop in common) else None


def _within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(box, outer, strict=True))


def _whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def _shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)
