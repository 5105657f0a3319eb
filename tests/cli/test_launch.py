"""The launcher's Windows branch. A console sends Ctrl-C to every process, as `killpg` does."""

import os
import signal
import subprocess
import sys

from pages import ROOT
from support import script


def test_on_windows_ctrl_c_lets_the_program_save(tmp_path):
    program = """
        import time
        try:
            print("up", flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.5)  # longer than subprocess waits before it kills
            print("saved")
            raise SystemExit(3)
    """
    launcher = (
        "import os, signal, sys; from safesummary._cli import launch; os.name = 'nt';"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.exit(launch.run(sys.argv[1:], {}))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", launcher, str(script(tmp_path, program))],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == "up\n"
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 3)
