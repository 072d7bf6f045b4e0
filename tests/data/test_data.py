import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from cl_theory import data

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 28, 28), dtype=np.uint8)
IMAGES = struct.pack(">4I", 2051, 3, 28, 28) + PIXELS.tobytes()
LABELS = struct.pack(">2I", 2049, 3) + bytes([7, 0, 9])
FILES = dict(zip(data._FILES, [IMAGES, LABELS] * 2, strict=True))


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Make "mnist" a tiny data set with no public mirrors, and give its cache folder."""
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in FILES.values())
    packed = tuple(hashlib.sha256(gzip.compress(content, mtime=0)).hexdigest() for content in FILES.values())
    monkeypatch.setitem(data._SOURCES, "mnist", data._Source((), checksums, packed))
    monkeypatch.setenv("CL_THEORY_DATA", str(tmp_path / "own"))
    return tmp_path / "cache" / "cl-theory" / "mnist"


@pytest.fixture
def server():
    """A loopback server whose folders behave as their names say."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            _, kind, name = self.path.split("/")
            if kind == "missing":
                self.send_error(404)
                return
            body = gzip.compress(FILES[name.removesuffix(".gz")] + b"!" * (kind == "altered"), mtime=0)
            body = b"<html>Sign in</html>" if kind == "page" else body
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if kind == "cut" else body)

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield (lambda *kinds: [f"http://127.0.0.1:{httpd.server_port}/{kind}/" for kind in kinds]), requests
        httpd.shutdown()


def test_it_tries_mirrors_in_turn_and_then_uses_the_cache(cache, server):
    urls, requests = server
    images = data.load(mirrors=urls("missing", "cut", "altered", "page", "good"))
    np.testing.assert_allclose(images.x_train[..., 0], PIXELS / 255, rtol=1e-6)
    assert (images.x_test.dtype, images.y_test.tolist()) == (np.float32, [7, 0, 9])
    assert sorted(path.name for path in cache.iterdir()) == sorted(f"{name}.gz" for name in FILES)
    requests.clear()
    data.load(mirrors=urls("good"))
    assert requests == []


def test_failed_downloads_name_each_cause_and_leave_no_file(cache, server):
    with pytest.raises(data.DataError, match=r"(?s)404.*IncompleteRead.*does not match.*CL_THEORY_DATA"):
        data.load(mirrors=server[0]("missing", "cut", "altered"))
    assert list(cache.iterdir()) == []


def test_the_users_folder_comes_first_and_a_damaged_file_is_named_and_kept(cache, server, tmp_path):
    urls, requests = server
    own = tmp_path / "own" / "mnist"
    own.mkdir(parents=True)
    for (name, content), suffix in zip(FILES.items(), ["", "", ".gz", ".gz"], strict=True):
        (own / f"{name}{suffix}").write_bytes(content)
    assert data.load(mirrors=urls("good")).y_train.tolist() == [7, 0, 9]

    damaged = own / "t10k-images-idx3-ubyte.gz"
    for content in (
        b"",
        gzip.compress(IMAGES)[:-20],
        gzip.compress(IMAGES[:-1]),
        gzip.compress(bytes(70 << 20)),
    ):
        damaged.write_bytes(content)
        with pytest.raises(data.DataError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
            data.load(mirrors=urls("good"))
        assert damaged.read_bytes() == content
    assert requests == []


def test_missing_and_unknown_data(cache, server):
    with pytest.raises(data.DataError, match="downloading is off"):
        data.load(download=False, mirrors=server[0]("good"))
    with pytest.raises(ValueError, match="fashion-mnist"):
        data.load("cifar")


@pytest.mark.parametrize(
    ("name", "first", "mean"), [("mnist", [5, 0, 4], 0.1307), ("fashion-mnist", [9, 0, 0], 0.2860)]
)
def test_the_real_files_load(name, first, mean, real_data):
    real_data(name)
    images = data.load(name, download=False)
    assert [array.shape for array in images] == [(60000, 28, 28, 1), (60000,), (10000, 28, 28, 1), (10000,)]
    assert images.y_train[:3].tolist() == first
    assert images.x_train.mean() == pytest.approx(mean, abs=1e-4)
