"""Run the benchmarks on this hardware, and write benchmarks.json and benchmarks.md.

Each script gets a fresh process, one at a time. Run nothing else meanwhile.
"""

import argparse
import contextlib
import datetime
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _report import HERE, LEGEND, RECORDS, Record, describe, probe_machine, table, with_ratios

FORMAT_VERSION = 1
# The slowest come last, so that a run cut short has all the others.
NAMES = sorted(
    {p.stem for p in HERE.glob("[!_]*.py")} - {"run"}, key=lambda n: (n in ("attack_strength", "search"), n)
)


def execute(command: list[str], folder: Path, timeout: float | None) -> tuple[str, str]:
    """The status of one script, and the reason if it did not finish."""
    environment = os.environ | {
        RECORDS: str(folder / "records"),
        "TMPDIR": str(folder),  # Even a killed script then leaves no files behind.
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # A cache from an earlier run would hide the compile times.
    }
    with (folder / "errors").open("wb") as errors:
        process = subprocess.Popen(
            command, stdout=sys.stderr, stderr=errors, env=environment, process_group=0
        )
    try:
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return "timed out", f"It was stopped after {timeout:g} s; allow more time, or use --quick."
    except KeyboardInterrupt:
        return "interrupted", "The run was stopped."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The group, since some scripts have children.
        process.wait()
    if code < 0:
        return "failed", f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    if code:
        raised = re.findall(r"^[\w.]*(?:Error|Exception|Pool)\b.*", read(folder / "errors"), re.MULTILINE)
        return "failed", raised[-1] if raised else f"It exited with status {code}."
    return "ok", ""


def read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def measure(name: str, quick: bool, timeout: float | None) -> Record:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(HERE / f"{name}.py"), *["--quick"] * quick]
        status, reason = execute(command, Path(folder), timeout)
        # What follows the last newline is empty, or a record that a kill cut short.
        entries = [json.loads(line) for line in read(Path(folder, "records")).split("\n")[:-1]]
        errors = read(Path(folder, "errors"))
    print(errors, end="", file=sys.stderr)
    measurements = with_ratios([entry for entry in entries if "skipped" not in entry])
    skips = [f"Skipped {entry['skipped']}" for entry in entries if "skipped" in entry]
    if status == "ok" and skips:
        status = "partly skipped" if measurements else "skipped"
    elif status == "ok" and not measurements:
        status, reason = "failed", "It recorded nothing."
    return {
        "status": status,
        "reason": " ".join([reason, *skips]).strip() or None,
        "seconds": round(time.perf_counter() - start, 1),
        "stderr": errors[-4000:],
        "measurements": measurements,
    }


def markdown(results: Record) -> str:
    parts = [
        "# Benchmarks",
        f"- Started: {results['started']}\n{describe(results['machine'], results['quick'])}",
    ]
    for name, result in results["benchmarks"].items():
        took = f", {result['seconds']:.0f} s" if result["seconds"] else ""
        rows = table(result["measurements"])
        parts += [f"## {name.strip('_')}: {result['status']}{took}", result["reason"], rows]
    return "\n\n".join(filter(None, [*parts, LEGEND])) + "\n"


def save(results: Record, folder: Path) -> None:
    for suffix, text in {"json": json.dumps(results, indent=1) + "\n", "md": markdown(results)}.items():
        draft = folder / f".benchmarks.{suffix}"
        draft.write_text(text, encoding="utf-8")
        draft.replace(folder / f"benchmarks.{suffix}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default="results/benchmarks", help="a folder (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="smaller sizes and fewer rounds")
    parser.add_argument("--timeout", type=float, metavar="S", help="seconds allowed to each script")
    parser.add_argument("--within", type=float, metavar="S", help="seconds allowed to all of them together")
    parser.add_argument("--tests", action="store_true", help="first run the tests in tests/sample.txt")
    options, began = parser.parse_args(), time.monotonic()
    names = list(dict.fromkeys(Path(name).stem for name in options.names)) or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(NAMES)}.")
    if not all(limit is None or limit > 0 for limit in (options.timeout, options.within)):
        parser.error("--timeout and --within must be positive numbers of seconds.")
    names = ["_sample_tests"] * options.tests + names

    # A scheduler's SIGTERM, or a closed terminal, must stop the running script just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    waiting = {"status": "not run", "reason": None, "seconds": None, "stderr": "", "measurements": []}
    benchmarks: dict[str, Record] = dict.fromkeys(names, waiting)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        results = {
            "format_version": FORMAT_VERSION,
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "quick": options.quick,
            "machine": probe_machine(),
            "benchmarks": benchmarks,
        }
        save(results, options.out)
    except subprocess.SubprocessError:
        parser.exit(1, "JAX did not start. Check its installation, the driver and JAX_PLATFORMS.\n")
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}. Choose another --out.")

    for done, name in enumerate(names):
        print(f"Running {name}", file=sys.stderr, flush=True)
        timeout = options.timeout
        if options.within:
            # Up to four times its share of what is left, so that one that hangs does not starve the rest.
            share = (began + options.within - time.monotonic()) * min(4 / (len(names) - done), 1)
            timeout = min(timeout or share, round(share, 1))
        benchmarks[name] = measure(name, options.quick, timeout)
        save(results, options.out)
        if benchmarks[name]["status"] == "interrupted":
            break
    print(markdown(results), flush=True)
    print(f"Wrote benchmarks.json and benchmarks.md to {options.out}", file=sys.stderr)
    statuses = {result["status"] for result in benchmarks.values()}
    return 130 if "interrupted" in statuses else int(bool(statuses & {"failed", "timed out"}))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # Between two scripts.
        sys.exit(130)
