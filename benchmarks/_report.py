"""How a benchmark reports. It starts no backend when imported, so a parent leaves the device free."""

import argparse
import atexit
import contextlib
import json
import math
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
QUICK = "--quick" in sys.argv
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BIKE = Path(os.environ.get("CL_THEORY_DATA", "."), "bike", "hour.csv").resolve()
BIKE_FLAGS = (
    "--label cnt --stage mnth --where yr=0 --order 1,2,3,4,5,6 --features hr:workingday,temp,hum,windspeed "
    "--n 80 --n-target 20"
)
RECORDS = "CL_THEORY_BENCHMARK_RECORDS"  # Names the file in which run.py collects a script's records.
LEGEND = (
    "The ratio is to the fastest peer of the same case that reached the accuracy asked for. A peer on one "
    "core is credited with all the cores, as if it scaled perfectly. Memory is the peak of the whole process "
    "up to that measurement, earlier cases and peers included. On the device, it is that of JAX's allocator "
    "on the fullest device."
)
_PACKAGES = "cl-theory jax jaxlib libtpu jax-cuda12-plugin jax-cuda13-plugin numpy scipy optax flax xarray"
_PEERS = "scikit-learn cvxpy rehline torch torchattacks"
Record = dict[str, Any]
_records: list[Record] = []


def begin(description: str | None, **flags: str) -> argparse.Namespace:
    """Read a script's flags. When it runs by itself, also print the machine now and the table at the end."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    for flag, meaning in {"quick": "smaller sizes and fewer rounds", **flags}.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    arguments = parser.parse_args()
    if RECORDS not in os.environ:
        print(describe(machine() if "jax" in sys.modules else probe_machine(), QUICK), flush=True)
        atexit.register(lambda: _records and print(f"\n{table(with_ratios(_records))}\n\n{LEGEND}"))
    return arguments


def record(
    case: str,
    name: str,
    throughput: float | None = None,
    unit: str | None = None,
    *,
    peer: bool = False,
    compile_seconds: float | None = None,
    accuracy: tuple[str, float] | None = None,
    accurate: bool = True,
    memory: Record | None = None,
    **details: float,
) -> None:
    """Report one measurement. Those of one `case` are compared, unless they are not `accurate` enough.

    `accuracy` is what was measured and its value. `memory` is another process's `peaks()`.
    """
    measure, reached = accuracy or (None, None)
    entry = {"case": case, "name": name, "peer": peer, "throughput": _number(throughput), "unit": unit}
    entry |= {"compile_seconds": _number(compile_seconds), **(memory or peaks())}
    entry |= {"accuracy": _number(reached), "accuracy_measure": measure, "accurate": bool(accurate)}
    _records.append(entry | {"details": {key: _number(value) for key, value in details.items()}})
    _send(_records[-1], f"{case}: {name}  {_rate(entry)}")


def skip(what: str, reason: object) -> None:
    _send({"skipped": f"{what}: {reason}"}, f"Skipped {what}: {reason}")


@contextlib.contextmanager
def needs(part: str | None = None) -> Iterator[None]:
    """If the block lacks a package, skip this part of the benchmark, or all of it when none is named."""
    try:
        yield
    except ModuleNotFoundError as error:
        skip(part or "everything", f"{error.name} is not installed; `make bench` installs the peers.")
        if part is None:
            sys.exit()


def _send(entry: Record, line: str) -> None:
    print(" ", line, flush=True)
    if RECORDS in os.environ:
        with Path(os.environ[RECORDS]).open("a") as stream:
            print(json.dumps(entry), file=stream)


def _number(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None  # JSON has no NaN.


def in_turns(calls: Iterable[Callable[[], Any]], rounds: int) -> list[float]:
    """Each call's median seconds. They take turns, so that a machine's drift falls on all alike."""
    calls = list(calls)
    times = [[timed(call)[0] for call in calls] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def race_steps(
    case: str,
    entries: dict[str, tuple[Callable[[], Any], int]],
    rounds: int,
    is_peer: Callable[[str], bool],
    unit: str = "steps/s",
    cold: dict[str, float] | None = None,
) -> None:
    """Each entry is a call and the steps that it takes. A first call compiles, unless `cold` has its time."""
    calls = [call for call, _ in entries.values()]
    firsts = dict(zip(entries, in_turns(calls, 1), strict=True)) | (cold or {})
    for (name, (_, steps)), seconds in zip(entries.items(), in_turns(calls, rounds), strict=True):
        more = {"compile_seconds": max(firsts[name] - seconds, 0), "milliseconds": 1000 * seconds / steps}
        record(case, name, steps / seconds, unit, peer=is_peer(name), **more)


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def compile_clock() -> Callable[[], float]:
    """Reads the seconds that JAX spends lowering and compiling from now on, for work that runs only once."""
    import jax

    events, seconds = ("jaxpr_to_mlir_module_duration", "backend_compile_duration"), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **_: seconds.append(duration) if event.endswith(events) else None
    )
    return lambda: sum(seconds)


def peaks() -> Record:
    """The most memory that this process has held so far."""
    # Loading JAX would add to the peak of a peer's process.
    devices = sys.modules["jax"].local_devices() if "jax" in sys.modules else []
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    device = max(((each.memory_stats() or {}).get("peak_bytes_in_use", 0) for each in devices), default=0)
    return {"process_peak_host_bytes": host, "process_peak_device_bytes": device or None}


def machine() -> Record:
    import jax

    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    versions = {"python": platform.python_version()}
    for package in f"{_PACKAGES} {_PEERS}".split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "cpu": names[0].partition(": ")[2] if names else platform.processor(),
        "cores": CORES,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def probe_machine() -> Record:
    """`machine()`, from a process that then lets go of the device."""
    command = [sys.executable, HERE / "_report.py"]
    return json.loads(subprocess.check_output(command, timeout=300).splitlines()[-1])


def describe(about: Record, quick: bool) -> str:
    lines = [
        f"Device: {about['device_count']} × {about['device']} ({about['backend']})",
        f"CPU: {about['cpu']}, {about['cores']} cores, {about['system']}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in about['versions'].items())}",
        *["**Quick run:** smaller sizes and fewer rounds than the full benchmarks"] * quick,
    ]
    return "\n".join(f"- {line}" for line in lines)


def with_ratios(records: list[Record]) -> list[Record]:
    def ratio(entry: Record) -> float | None:
        fair = [r for r in records if r["case"] == entry["case"] and r["accurate"] and r["throughput"]]
        fastest = max((r["throughput"] for r in fair if r["peer"]), default=None)
        return entry["throughput"] / fastest if fastest and entry in fair else None

    return [entry | {"ratio_to_fastest_peer": ratio(entry)} for entry in records]


def table(records: list[Record]) -> str:
    header = ["case", "measurement", "compile (s)", "throughput", "ratio"]
    rows = [[*header, "host peak (GiB)", "device peak (GiB)", "accuracy", "details"], *map(_cells, records)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = zip(*([head, "-" * len(head), *rest] for head, *rest in padded), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(entry: Record) -> list[str]:
    accuracy = entry["accuracy_measure"] and f"{entry['accuracy_measure']} {_figure(entry['accuracy'])}"
    return [
        entry["case"],
        entry["name"] + " (peer)" * entry["peer"],
        "" if entry["compile_seconds"] is None else f"{entry['compile_seconds']:.1f}",
        _rate(entry),
        _figure(entry["ratio_to_fastest_peer"], ""),
        *(
            f"{b / 2**30:.2f}" if (b := entry[f"process_peak_{at}_bytes"]) else ""
            for at in ("host", "device")
        ),
        (accuracy or "") + ", not enough" * (not entry["accurate"]),
        "; ".join(f"{key.replace('_', ' ')} {_figure(value)}" for key, value in entry["details"].items()),
    ]


def _rate(entry: Record) -> str:
    return f"{_figure(entry['throughput'])} {entry['unit']}" if entry["unit"] else ""


def _figure(value: float | None, missing: str = "not finite") -> str:
    return missing if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    print(json.dumps(machine()))
