"""The tests in tests/sample.txt, recorded as a benchmark's figures are."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from _report import CORES, HERE, begin, record

if __name__ == "__main__":
    begin(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        report, workers = Path(folder, "tests.xml"), min(CORES, 8)
        options = ["-q", f"-n{workers}", "--dist=worksteal", f"--junitxml={report}"]
        shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The workers share the device.
        command = [sys.executable, "-m", "pytest", "@tests/sample.txt", *options]
        status = subprocess.run(command, cwd=HERE.parent, env=shared, stdout=sys.stderr).returncode
        suite = ElementTree.parse(report).getroot()[0]
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    record("A sample of every area", "pytest", accurate=status == 0, **counts)
    sys.exit(status)
