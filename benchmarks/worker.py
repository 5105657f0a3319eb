"""Runs one measurement in a fresh process, so that none inherits another's compilations."""

from __future__ import annotations

import importlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile

MEMORY_CAP = 10 << 30
"""On the CPU, so that a histogram which needs more fails by itself and spares the machine."""


def run(section: str, device: str, **job: object) -> list[dict]:
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    if device == "cpu" and section not in ("machine", "gpu_counts"):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if section == "memory":
        environment["TF_ENABLE_ONEDNN_OPTS"] = "0"
    command = [sys.executable, "-m", __name__, section, device, json.dumps(job)]
    root = pathlib.Path(__file__).parent.parent
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{section} {job} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _main(section: str, device: str, job: str) -> None:
    if device == "cpu" and section not in ("machine", "gpu_counts") and sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    module = importlib.import_module(f"benchmarks.{section}")
    with tempfile.TemporaryDirectory() as logdir:
        rows = list(module.measure(logdir, **json.loads(job)))
        dropped = importlib.import_module("safesummary").status().dropped
    if dropped and section != "soak":
        raise SystemExit(f"Summaries were dropped, so the times mean nothing: {dropped}")
    print(json.dumps(rows))


if __name__ == "__main__":
    _main(*sys.argv[1:])
