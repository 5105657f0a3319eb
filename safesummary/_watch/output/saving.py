"""The option `save_findings`: writes a finding's text, batch and weights to a directory."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import shutil
import time
import zipfile
from typing import Callable, Iterable, Mapping

import numpy as np

from ..._core import ledger, tags
from ..._core.guard import explain
from ..._core.options import Options
from ..decide import samples
from ..types import Sources

MOST_SAVED = 3
"""A process saves no more findings than this, so that a sweep cannot fill the disk."""
MOST_BYTES = 64 << 20
MOST_SECONDS = 10.0
"""The batches of further skipped steps are saved until they have cost one of these."""


class _Batches:
    """What has been saved of them, since the last `reset()`."""

    def __init__(self) -> None:
        self.seen: set[bytes] = set()
        self.bytes = 0
        self.seconds = 0.0


@functools.lru_cache(maxsize=1)
def _batches(generation: int) -> _Batches:
    return _Batches()


def wants_batches(settings: Options) -> bool:
    return settings.bad_update == "skip" and settings.save_findings is not None and _has_room()


def _has_room() -> bool:
    spent = _batches(ledger.generation())
    return spent.bytes < MOST_BYTES and spent.seconds < MOST_SECONDS


def save_batch(home: str, update: int, fetch: Callable[[], Sources]) -> None:
    """Saves a skipped step's inputs, cut to their bad rows, unless those have been saved before."""
    spent = _batches(ledger.generation())
    start = time.monotonic()
    arrays = _new_rows(fetch().batch)
    spent.bytes += sum(array.nbytes for array in arrays.values())
    if arrays and spent.bytes <= MOST_BYTES:
        os.makedirs(home, exist_ok=True)
        _write(os.path.join(_new_directory(home, update), "batch.npz"), arrays)
    spent.seconds += time.monotonic() - start
    if not _has_room():
        limits = f"{MOST_BYTES >> 20} MB or {MOST_SECONDS:.0f} s"
        ledger.say(f"saving skipped batches has reached its limit of {limits} at update {update}.")


def _new_rows(batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The same bad samples come again in each epoch, and in other company."""
    arrays = _unique(batch.items())
    rows = samples.bad_rows(arrays)
    if rows is not None:
        arrays = {name: array[rows] for name, array in arrays.items()}
    parts = [arrays.values()] if rows is None else zip(*arrays.values())
    digests = {hashlib.sha256(b"".join(x.tobytes() for x in part)).digest() for part in parts}
    seen = _batches(ledger.generation()).seen
    is_new = not digests <= seen
    seen.update(digests)
    return arrays if is_new else {}


def save(home: str, update: int, text: str, sources: Sources) -> str:
    """Returns a further line for the finding, which says where it is or why it is not."""
    if not any(ledger.is_first_time("watch", "saved", str(slot)) for slot in range(MOST_SAVED)):
        return f"\n  It is not saved whole, because this process has saved {MOST_SAVED} findings."
    files = {
        "batch": _unique(sources.batch.items()),
        "weights": _unique(reversed(list(sources.variables.values()))),
    }
    files = {name: arrays for name, arrays in files.items() if arrays}
    directory = None
    try:
        os.makedirs(home, exist_ok=True)
        size = sum(array.nbytes for arrays in files.values() for array in arrays.values())
        if 2 * size > shutil.disk_usage(home).free:
            raise OSError(f"its {size:,} bytes would take over half of the free space")
        directory = _new_directory(home, update)
        with open(os.path.join(directory, "finding.txt"), "w", encoding="utf-8") as file:
            file.write(text + "\n")
        for name, arrays in files.items():
            _write(os.path.join(directory, f"{name}.npz"), arrays)
    except OSError as error:
        if directory:
            shutil.rmtree(directory, ignore_errors=True)
        return "\n  " + tags.printable(f"It could not be saved in {home} ({explain(error)}).")
    _new_rows(sources.batch)  # which are now known
    saved = ", ".join(["finding.txt", *(f"{name}.npz" for name in files)])
    return "\n  " + tags.printable(f"Saved in {os.path.abspath(directory)}: {saved}.")


def _new_directory(home: str, update: int) -> str:
    for attempt in itertools.count(1):
        path = os.path.join(home, _numbered(f"update-{update}", "-", attempt))
        try:
            os.mkdir(path)
            break
        except FileExistsError:  # another run's, or another worker's
            continue
    return path


def _numbered(name: str, separator: str, number: int) -> str:
    return name if number == 1 else f"{name}{separator}{number}"


def _unique(named: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays in types that need no pickle and no TensorFlow. A repeated name gets `#2`."""
    arrays: dict[str, np.ndarray] = {}
    for name, array in named:
        keys = (_numbered(name, "#", number) for number in itertools.count(1))
        plain = {"O": bytes, "V": np.float32}.get(array.dtype.kind, array.dtype)
        arrays[next(key for key in keys if key not in arrays)] = array.astype(plain, copy=False)
    return arrays


def _write(path: str, arrays: dict[str, np.ndarray]) -> None:
    """`np.savez` would take an input that is called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
