"""The format of one checkpoint: a NumPy archive with an array for each leaf of a pytree.

ZIP keeps a CRC-32 of each array. Orbax has no such check, and takes hundreds of megabytes more to restore a
large state. It also reads paths as patterns, refuses empty arrays and configures the user's logging.
"""

import collections
import contextlib
import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.tree_util import KeyPath, keystr
from numpy.lib import format as npy

from cl_theory._runtime.pieces import Layout, Shape, assemble, pieces

FORMAT_VERSION = 2
Tree = TypeVar("Tree")
Leaf = jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | complex | str


def write(file: IO[bytes], tree: object) -> None:
    entries = {}
    with zipfile.ZipFile(file, "w") as archive:
        for name, leaf in _named(tree):
            array = jax.random.key_data(leaf) if isinstance(leaf, jax.Array) and _is_key(leaf) else leaf
            array = array if isinstance(array, jax.Array) else np.asarray(array)
            if array.dtype.hasobject:
                raise ValueError(f"Cannot save {name}, a {type(leaf).__name__}. Make it an array.")
            layout = Layout(array.shape, getattr(array, "sharding", None))
            # NumPy's header cannot name bfloat16 and its kin, so it calls them bytes.
            foreign = array.dtype.isbuiltin == 2
            entries[name] = {
                "shape": array.shape,
                "dtype": array.dtype.name if foreign else array.dtype.str,
                "part": layout.part,
                "zero": array.size > 0
                and not any(piece.reshape(-1).view(np.uint8).any() for piece in pieces(array, layout)),
            }
            if entries[name]["zero"]:  # Such as the moments of weights that have had no gradient.
                continue
            descr = f"|V{array.dtype.itemsize}" if foreign else array.dtype.str
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(
                    member, {"descr": descr, "fortran_order": False, "shape": layout.shape}
                )
                for piece in pieces(array, layout):
                    member.write(piece.reshape(-1).view(np.uint8).data)
        archive.writestr("index.json", json.dumps({"format_version": FORMAT_VERSION, "arrays": entries}))


def read(path: Path, like: Tree) -> Tree:
    with _reading(path):
        archive = zipfile.ZipFile(path)

    def restore(name: str, leaf: Leaf) -> Leaf:
        if name not in index["arrays"]:
            raise _mismatch(path, f"it has no {name}")
        wanted, entry = _wanted(leaf), index["arrays"][name]
        shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
        # A Python scalar has no precision of its own, so a scalar's may differ.
        if shape != wanted.shape or (shape and dtype != wanted.dtype):
            raise _mismatch(path, f"{name} is {dtype}{list(shape)}, not {wanted.dtype}{list(wanted.shape)}")
        layout = Layout(shape, wanted.sharding)
        if entry["part"] != np.array(layout.part).tolist():
            raise ValueError(
                f"{path} was saved by a process that held another part of {name}. Resume with the same "
                "processes and sharding, each with the folder that it had."
            )
        if entry["zero"]:
            return _rebuilt(leaf, lambda shape: np.zeros(shape, dtype), layout)
        with _reading(path):
            member = archive.open(f"{name}.npy")
            npy.read_magic(member)
            npy.read_array_header_1_0(member)

        def next_piece(shape: Shape) -> np.ndarray:
            with _reading(path):
                return np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

        with member:
            found = _rebuilt(leaf, next_piece, layout)
            with _reading(path):
                if member.read(1):  # The checksum is compared only at the end.
                    raise zipfile.BadZipFile(f"{name} is too long")
        return found

    with archive:
        with _reading(path):
            index = json.loads(archive.read("index.json"))
        check_version(path, index["format_version"])
        return jax.tree.unflatten(jax.tree.structure(like), [restore(*pair) for pair in _named(like)])


def read_version_1(path: Path, like: Tree, old_name: Callable[[str], str | None]) -> Tree:
    """From Orbax's checkpoint of a flat dictionary, in which each entry is a Zarr array."""
    import tensorstore

    def restore(keys: KeyPath, leaf: Leaf) -> Leaf:
        if (name := old_name(keystr(keys, simple=True, separator="."))) is None:
            return leaf
        if name not in names:
            raise _mismatch(path, f"it has no {name}")
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}, "path": f"{name}/"}
        with _reading(path):
            spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
            array = tensorstore.open(spec, read=True).result().read().result()
        wanted = _wanted(leaf)
        if array.shape != wanted.shape:
            raise _mismatch(path, f"{name} has the shape {array.shape}, not {wanted.shape}")
        layout = Layout(wanted.shape, wanted.sharding)
        if layout.part:
            array = np.concatenate([array[tuple(slice(*ends) for ends in box)] for box in layout.part])
        stream = io.BytesIO(array.tobytes())

        def next_piece(shape: Shape) -> np.ndarray:
            return np.frombuffer(stream.read(math.prod(shape) * array.itemsize), array.dtype).reshape(shape)

        return _rebuilt(leaf, next_piece, layout)

    with _reading(path):
        entries = json.loads((path / "_METADATA").read_bytes())["tree_metadata"].values()
        names = {entry["key_metadata"][0]["key"] for entry in entries}
    return jax.tree.map_with_path(restore, like)


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this version reads formats up to {FORMAT_VERSION}. "
            "Upgrade cl-theory, or choose another folder."
        )


def damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is damaged. Delete it and run again: only that part will be recomputed.")


def _named(tree: object) -> Iterator[tuple[str, Leaf]]:
    """Dotted paths, with the dots inside a key escaped. A path that recurs gets a number."""
    seen = collections.Counter[str]()
    for keys, leaf in jax.tree.leaves_with_path(tree):
        name = ".".join(quote(keystr((key,), simple=True), safe="").replace(".", "%2E") for key in keys)
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", leaf


def _wanted(leaf: Leaf) -> jax.ShapeDtypeStruct:
    """The plain array that stands for a leaf. It has a sharding only if it belongs on devices."""
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype)
    sharding = leaf.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):  # From eval_shape.
        sharding = None if sharding.mesh.empty else sharding.update(mesh=jax.sharding.get_mesh())
    plain = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))
    if _is_key(leaf):
        plain = jax.eval_shape(jax.random.key_data, plain)
    return jax.ShapeDtypeStruct(plain.shape, plain.dtype, sharding=sharding, weak_type=plain.weak_type)


def _rebuilt(leaf: Leaf, next_piece: Callable[[Shape], np.ndarray], layout: Layout) -> Leaf:
    """A leaf of the same kind as `leaf`."""
    wanted = _wanted(leaf)
    if not hasattr(leaf, "dtype"):
        return next_piece(()).item()
    array: jax.Array | np.ndarray
    if wanted.sharding is None:
        array = np.empty(wanted.shape, wanted.dtype)
        for index in layout.indices(wanted.dtype):
            array[index] = next_piece(np.shape(array[index]))
    else:
        array = assemble(lambda shape: next_piece(shape).astype(wanted.dtype, copy=False), wanted, layout)
    if _is_key(leaf):
        impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
        return jax.random.wrap_key_data(
            array if isinstance(array, jax.Array) else jnp.array(array), impl=impl
        )
    return array[()] if isinstance(leaf, np.generic) else array


def _is_key(leaf: Leaf) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _mismatch(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path} belongs to another model or optimiser: {cause}. Go back to the one that it was saved "
        "with, or choose another folder."
    )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):  # These are no reason to delete a checkpoint.
        raise
    except Exception as error:  # Damaged bytes raise many kinds in the libraries that parse them.
        raise damaged(path) from error
