"""The options that every script here takes."""

import argparse
import tempfile
from pathlib import Path


def options(description: str | None, name: str, seeds: int, parts: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, default=Path("results", name), help="the folder for tables and figures"
    )
    parser.add_argument("--seeds", type=int, default=seeds, help="the number of runs of each arm")
    if parts:
        parser.add_argument("--only", default="", help="run just the parts whose names hold this text")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("an interval needs --seeds 2 or more")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
    except OSError as error:
        parser.error(f"cannot write to the folder {args.out}: {error.strerror}. Choose another folder.")
    return args
