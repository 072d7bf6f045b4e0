import json
import os

import pytest
from commands import finish, start

# Each case runs in a fresh process, since the cache is a setting of the whole process.
PROGRAM = """
import json, sys, warnings, jax, numpy as np, cl_theory as cl
warnings.simplefilter("error")
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
folder = cl.enable_compile_cache(max_bytes=int(sys.argv[1]))
for size in (3, 4, 5):
    assert float(jax.jit(lambda x: (x * x).sum())(np.ones(size))) == size
print(json.dumps([folder and str(folder), sum(hits)]))
"""


def launch(setting, max_bytes=1 << 30, **variables):
    given = {"CL_THEORY_COMPILE_CACHE": setting, "JAX_COMPILATION_CACHE_DIR": None, "JAX_PLATFORMS": "cpu"}
    return start(PROGRAM, max_bytes, **given | variables)


def outcome(process):
    """The folder, and how many of the three programs were loaded from it."""
    return json.loads(finish(process)[0])


def test_two_processes_share_a_folder_and_damaged_entries_are_passed_over(tmp_path):
    for process in [launch(tmp_path), launch(tmp_path)]:
        assert outcome(process)[0] == str(tmp_path)
    cut, emptied, whole = sorted(tmp_path.glob("*-cache"))
    cut.write_bytes(cut.read_bytes()[:100])
    emptied.write_bytes(b"")
    written = whole.stat().st_mtime_ns
    assert outcome(launch(tmp_path))[1] == 1
    assert whole.stat().st_mtime_ns == written


def test_the_least_recent_entries_go_first_and_other_files_stay(tmp_path):
    old, recent = (tmp_path / f"jit_f-{digit * 64}-cache" for digit in "01")
    for age, path in enumerate([recent, old, tmp_path / "notes.txt"], 1):
        path.write_bytes(bytes(60_000))
        os.utime(path, (10**9 - age, 10**9 - age))
    outcome(launch(tmp_path, 100_000))
    assert [path.exists() for path in (recent, old, tmp_path / "notes.txt")] == [True, False, True]
    assert 60_000 < sum(path.stat().st_size for path in tmp_path.glob("*-cache")) <= 100_000


@pytest.mark.parametrize("setting", ["off", None])
def test_it_can_be_turned_off_and_does_without_a_home_that_it_cannot_write_to(setting, tmp_path):
    home = tmp_path / "home"
    home.mkdir() if setting else home.touch()  # Not even root can make a folder inside a file.
    assert outcome(launch(setting, HOME=home, XDG_CACHE_HOME=None)) == [None, 0]
    assert list(tmp_path.rglob("*")) == [home]
