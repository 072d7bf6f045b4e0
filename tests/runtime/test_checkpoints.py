import collections
import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT, finish, start
from hypothesis import given
from hypothesis import strategies as st

from cl_theory._runtime import archives, pieces
from cl_theory._runtime.behaviour import program_digest
from cl_theory._runtime.checkpoints import Checkpoints, open_checkpoints

W = {"w": np.arange(6.0)}


def opened(folder, model=jnp.tanh):
    x = jnp.arange(3.0)
    return open_checkpoints(folder, {"steps": 3}, program_digest(model, x), lambda: {"probe": [model(x)]})


def test_a_model_is_judged_by_what_it_computes(tmp_path):
    for same in (jnp.tanh, lambda x: jnp.sinh(x) / jnp.cosh(x)):
        with opened(tmp_path, same) as store:
            store.remember("result", lambda: 1)
    with (
        pytest.raises(ValueError, match="model was another"),
        opened(tmp_path, lambda x: 1.001 * jnp.tanh(x)),
    ):
        pass


def test_a_file_system_without_flock_gets_no_lock_that_could_outlive_a_job(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    # The first stands for a job that was killed, and so never let go.
    with pytest.warns(RuntimeWarning, match="has no locks"), opened(tmp_path), opened(tmp_path) as store:
        assert store.has("settings")


@pytest.mark.parametrize(
    "text", ['{"rate": 0.1}', '{"format_version": 7}', '{"format_version": 1, "probe": 2}', "[1]", "// mine"]
)
def test_a_users_own_settings_are_kept_and_are_no_reason_to_upgrade(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(ValueError, match="did not write"), opened(tmp_path):
        pass
    assert (tmp_path / "settings.json").read_text() == text


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archives, "FORMAT_VERSION", 3)
        with opened(tmp_path) as store:
            store.save("a", 1, W)
    with pytest.raises(ValueError, match="Upgrade"), opened(tmp_path):
        pass
    with pytest.raises(ValueError, match="Upgrade"):
        store.latest("a", W)


def test_any_pytree_returns_as_it_was_under_any_path(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 8)
    tree = {
        "a.b": jnp.ones(2),
        "a": {"b": jnp.zeros(2), "": np.zeros((0, 3)), "../é": jnp.zeros((3, 0))},
        "alike": collections.OrderedDict([(1, np.float32(1)), ("1", np.int8(2))]),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))],
        "types": [
            jnp.array([1.5, np.inf, 0, -2, 3], jnp.bfloat16),
            jnp.array([True, False]),
            jnp.asarray(0.5),
        ],
        "host": [np.arange(6).reshape(2, 3).T + 2**40, np.array(0.1)],
        "python": [None, 2**40, 0.1, True, 1j, "text"],
    }
    with opened(tmp_path / "hidden=[64, 64] *?** é %20#") as store:
        store.save("μ [0.1]/x", 3, tree)
        step, found = store.latest("μ [0.1]/x", tree)
    assert step == 3
    assert repr(jax.tree.leaves_with_path(found)) == repr(jax.tree.leaves_with_path(tree))
    assert list(map(type, jax.tree.leaves(found))) == list(map(type, jax.tree.leaves(tree)))
    assert found["host"][0].flags.writeable
    assert logging.root.handlers == []


@given(shape=st.lists(st.integers(0, 5), max_size=3), limit=st.integers(4, 64))
def test_numpy_reads_what_was_written_in_pieces(tmp_path, monkeypatch, shape, limit):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", limit)
    array, store = np.random.default_rng(0).normal(size=shape).astype("f4"), Checkpoints(tmp_path)
    store.save("a", 1, {"params": [jax.device_put(array)]})
    with np.load(tmp_path / "a/checkpoint-1.npz") as archive:
        np.testing.assert_array_equal(archive["params.0"], array, strict=True)
        assert json.loads(archive["index.json"])["format_version"] == 2
    np.testing.assert_array_equal(store.latest("a", {"params": [0 * array]})[1]["params"][0], array)


def test_no_damaged_byte_gives_other_values(tmp_path):
    store, path = Checkpoints(tmp_path), tmp_path / "a/checkpoint-1.npz"
    store.save("a", 1, W)
    whole, refusals = path.read_bytes(), []
    flipped = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(len(whole))]
    for content in [*flipped, whole[:200], b""]:
        path.write_bytes(content)
        try:
            np.testing.assert_array_equal(store.latest("a", {"w": np.zeros(6)})[1]["w"], W["w"])
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > len(whole) / 2  # The other bytes are ZIP's dates and the like.
    assert all("checkpoint-1.npz is damaged" in refusal for refusal in refusals)


@pytest.mark.parametrize("like", [{"v": np.zeros(6)}, {"w": np.zeros((2, 3))}, {"w": np.zeros(6, int)}])
def test_another_state_is_not_called_damage(tmp_path, like):
    Checkpoints(tmp_path).save("a", 1, W)
    with pytest.raises(ValueError, match="another model"):
        Checkpoints(tmp_path).latest("a", like)


def test_a_save_deletes_only_its_own_files(tmp_path):
    store, mine = Checkpoints(tmp_path), ["99/notes", "best/w.npy", "5.npz", "checkpoint-1-best.npz"]
    for name in [*mine, ".checkpoint.partial"]:
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_text("mine")
    assert store.latest("a", None) == (0, None)
    for step in (9, 10):
        store.save("a", step, W)
    left = {str(path.relative_to(tmp_path / "a")) for path in tmp_path.rglob("*") if path.is_file()}
    assert (left, store.last_step("a")) == ({*mine, "checkpoint-10.npz"}, 10)


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Checkpoints(tmp_path)
    store.save("a", 1, W)
    monkeypatch.setattr(os, "fsync", fsync)
    for write in (lambda: store.save("a", 2, {"w": np.zeros(6)}), lambda: store.remember("b", lambda: 1)):
        with pytest.raises(ValueError, match=r"No space left on device\. Free some space"):
            write()
    assert os.listdir(tmp_path / "a") == ["checkpoint-1.npz"]
    np.testing.assert_array_equal(store.latest("a", W)[1]["w"], W["w"])


def test_threads_save_at_once(tmp_path):
    def run(number):
        for step in range(1, 4):
            Checkpoints(tmp_path).save(f"runs/{number}", step, [10 * number + step])
        return Checkpoints(tmp_path).latest(f"runs/{number}", [0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [(3, [10 * number + 3]) for number in range(4)]


def test_the_host_holds_only_pieces_and_buffers_can_be_donated(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 2**16)
    store, values = Checkpoints(tmp_path), [np.arange(n, dtype="f4") for n in (2**20, 16)]
    saved = jax.tree.map(lambda a: jnp.asarray(a) + 0, values)
    store.save("a", 1, saved)
    store.latest("a", saved)  # Compiling allocates too.
    tracemalloc.start()
    store.save("a", 2, saved)
    found = store.latest("a", saved)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values[0].nbytes / 4
    negate = jax.jit(jnp.negative, donate_argnums=0)
    for array, expected in zip(saved + found, 2 * values, strict=True):
        address, result = array.unsafe_buffer_pointer(), negate(array)
        assert result.unsafe_buffer_pointer() == address
        np.testing.assert_array_equal(result, -expected)


def test_format_1_restores_under_old_names_and_gives_way_to_format_2(tmp_path):
    store = Checkpoints(shutil.copytree(ROOT / "tests/stored/v2/checkpoints", tmp_path / "old [1] é"))
    like = {"state": {"weights": jnp.zeros(5)}, "count": np.int32(0), "new": 7}
    names = {"state.weights": "params", "count": "optimizer_state.0.count"}
    step, found = store.latest("stage-1", like, names.get)
    assert (step, found["count"], found["new"]) == (10, 30, 7)  # The first stage made 20 updates.
    assert isinstance(found["state"]["weights"], jax.Array)
    np.testing.assert_allclose(found["state"]["weights"][:2], [0.7404419, 0.03955078], rtol=1e-6)
    with pytest.raises(ValueError, match="it has no count"):
        store.latest("stage-1", like)

    store.save("stage-1", 15, found | {"new": 8})
    assert store.latest("stage-1", like, names.get)[1]["new"] == 8
    assert store.latest("stage-0", like, names.get)[1]["count"] == 20
    shutil.rmtree(store.folder / "stage-0/20/d")
    with pytest.raises(ValueError, match="20 is damaged"):
        store.latest("stage-0", like, names.get)


SETUP = """
import sys
from pathlib import Path
import jax, numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from cl_theory._runtime import pieces
from cl_theory._runtime.checkpoints import Checkpoints

pieces._PIECE_BYTES = 96
store, whole = Checkpoints(Path(sys.argv[1])), np.arange(96, dtype="f4").reshape(8, 12)

def spread(mesh, *spec):
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, jax.P(*spec)), whole.__getitem__)

def check(found, like):
    assert found.sharding == like.sharding
    for shard in found.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])
"""

MESHES = """
jax.config.update("jax_num_cpu_devices", 4)
for kind in (AxisType.Auto, AxisType.Explicit):
    four = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"), axis_types=(kind, kind))
    two = Mesh(jax.devices()[:1:-1], ("a",), axis_types=(kind,))
    keys = jax.device_put(jax.random.split(jax.random.key(0), 4), NamedSharding(four, jax.P("a")))
    for like in (spread(two, None, "a"), spread(four, "b"), spread(two), jax.numpy.asarray(whole)):
        with jax.set_mesh(four):
            store.save("a", 1, [spread(four, "a", "b"), keys])
            structs = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in (like, keys)]
            found, found_keys = store.latest("a", structs)[1]
        check(found, like)
        assert found.committed == like.committed
        assert found_keys.sharding.is_equivalent_to(keys.sharding, 1)
        np.testing.assert_array_equal(*map(jax.random.key_data, (found_keys, keys)))
like = spread(four, "b", "a")
with jax.set_mesh(four):
    check(store.latest("a", jax.eval_shape(lambda a: [a], like))[1][0], like)
"""

PROCESSES = """
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[2]}"
jax.distributed.initialize(
    address, 2, int(sys.argv[3]), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(jax.devices(), ("a",))
tree = [spread(mesh, None, "a"), spread(mesh), jax.numpy.asarray(whole)]
for step in range(1 + jax.process_index()):  # Neither waits for the other.
    store.save("a", 1 + step, tree)
jax.tree.map(check, store.latest("a", tree)[1], tree)
try:
    store.latest("a", [spread(mesh, "a")])
except ValueError as error:
    assert "another part" in str(error)
else:
    sys.exit("Shards that this process never held were restored.")
"""


def test_a_checkpoint_restores_to_any_sharding(tmp_path):
    finish(start(SETUP + MESHES, tmp_path))


@pytest.mark.slow
def test_each_process_of_a_job_saves_its_own_shards(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    for process in [start(SETUP + PROCESSES, tmp_path / str(i), port, i) for i in range(2)]:
        finish(process)
    assert [Checkpoints(tmp_path / str(i)).last_step("a") for i in range(2)] == [1, 2]
