"""`safesummary run`: becomes `python <program>`, with a start-up hook that its children inherit."""

from __future__ import annotations

import os
import signal
import subprocess
import sys

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_bootstrap")


def run(program: list[str], variables: dict[str, str]) -> int:
    if not program or program == ["-m"]:
        raise ValueError("run needs a script, or -m and a module")
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise FileNotFoundError(f"cannot run {program[0]}: no such file")
    path = os.pathsep.join(filter(None, [_BOOTSTRAP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **variables, "PYTHONPATH": path}
    command = [sys.executable, *program]
    if os.name == "nt":  # there, exec returns to the shell before the program ends
        # The console sends Ctrl-C to the program too, which must have the time to save. An
        # ignored signal would be inherited, but a handler is not.
        for name in ("SIGINT", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: None)
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
