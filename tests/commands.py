"""Running `cl-theory`, and Python, as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from cl_theory._cli import app

ROOT = Path(__file__).parent.parent
COMMAND = "from cl_theory._cli import app; app()"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def invoke(*arguments):
    """In this process. It may fail, but never with a traceback."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result


def start(code, *arguments, **variables):
    """A fresh Python, with these changes to the environment. None removes a variable."""
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | variables
    # Collections are much of a short process's time.
    command = [sys.executable, "-c", f"import gc; gc.disable()\n{code}", *map(str, arguments)]
    env = {name: str(value) for name, value in env.items() if value is not None}
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, status=0):
    """Its standard output and error. The limit is for a deadlock: a busy machine is far within it."""
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err
