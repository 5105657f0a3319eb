"""A stand-in GPU, which counts what a program would ask of a card. It gives no times.

XLA programs are compiled for the CPU, and each counts as one op however many kernels it holds.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import pathlib
import platform
import shutil
import subprocess
import threading
from typing import Callable, NamedTuple

import tensorflow as tf

_SOURCE = pathlib.Path(__file__).with_name("device.cc")
_BUILD = _SOURCE.parents[2] / "build"


class Unavailable(Exception):
    """The stand-in cannot be built here. The message says why."""


class Counts(NamedTuple):
    """What the program's thread asks for, and apart from that the writer thread."""

    ops: int
    waits: int
    """Round trips to the host that follow one another."""
    downloads: int
    downloaded_bytes: int
    uploaded_bytes: int
    writer_waits: int
    writer_downloaded_bytes: int


def plug_in(gpus: int = 1) -> Callable[[Callable[[], object]], Counts]:
    """Call this before TensorFlow lists its devices. Returns `count(action)`."""
    library = ctypes.CDLL(str(_build()))
    library.take_log.restype = ctypes.c_char_p
    library.plug_in(gpus)

    def count(action: Callable[[], object]) -> Counts:
        writer = ctypes.c_long(_writer_thread())
        library.take_log()
        library.set_counting(True, writer)
        try:
            action()
        finally:
            library.set_counting(False, writer)
        _writer_thread()
        events = [line.split() for line in library.take_log().decode().splitlines()]
        kinds = ("op", "wait", "download", "upload", "background_wait", "background_download")
        ops, waits, down, up, later, fetched = (
            [int(size) for kind, size in events if kind == wanted] for wanted in kinds
        )
        return Counts(len(ops), len(waits), len(down), sum(down), sum(up), len(later), sum(fetched))

    return count


def _writer_thread() -> int:
    """Waits for safesummary's writer thread, and gives the system's number for it."""
    from safesummary._live import writer_thread

    found: list[int] = []
    writer_thread.hand_over(lambda: found.append(threading.get_native_id()), [], wait=True)
    return found[0]


def _build() -> pathlib.Path:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("the stand-in GPU needs Linux on x86-64")
    if tf.__version__.startswith("1.") or not tf.test.is_built_with_cuda():
        raise Unavailable("the stand-in GPU needs the GPU kernels of the `tensorflow` 2 wheel")
    if not shutil.which("g++"):
        raise Unavailable("the stand-in GPU needs g++")
    version = hashlib.sha256(_SOURCE.read_bytes() + tf.__version__.encode()).hexdigest()[:12]
    path = _BUILD / f"standin-{version}.so"
    if not path.exists():
        _BUILD.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", _SOURCE, "-o", partial, "-shared", "-fPIC", "-w", "-DNDEBUG"]
        command += ["-fno-access-control", *tf.sysconfig.get_compile_flags()]
        command += [*tf.sysconfig.get_link_flags(), "-l:libtensorflow_cc.so.2"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            error = next((x for x in done.stderr.splitlines() if "error" in x), done.stderr)
            raise Unavailable(f"the stand-in GPU does not build on {tf.__version__}: {error}")
        partial.replace(path)
    return path
