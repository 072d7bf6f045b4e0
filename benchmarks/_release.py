"""The last release, as a peer."""

import subprocess
import sys
from pathlib import Path

from _report import HERE, skip

RELEASE = "51bd789"


def check_out(folder: Path) -> Path | None:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        skip("the release", f"git cannot find {RELEASE}; run this in a full clone.")
        return None
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "cl_theory"], check=True)
    return folder
