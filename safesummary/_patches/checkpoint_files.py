"""A checkpoint on disk: its files, copying and removing them, and what they hold."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import zipfile
from typing import IO, Iterator, Sequence

import numpy as np

from .._core.paths import is_local
from .._tf import tf, v1

gfile = tf.io.gfile

_DATA_FILE = r"\.data-\d+-of-\d+"


def exists(path: str) -> bool:
    """`gfile.exists` raises inside C++ to say no, which can turn a Ctrl-C into a RuntimeError."""
    return os.path.exists(path) if is_local(path) else gfile.exists(path)


def parts(path: str) -> list[str]:
    """The files of a checkpoint, which is a prefix, a file or a directory."""
    if _is_directory(path):
        return [os.path.join(top, name) for top, _, names in gfile.walk(path) for name in names]
    directory, name = os.path.split(path)
    own = re.compile(rf"{re.escape(name)}({_DATA_FILE}|\.index|\.meta)?")
    names = gfile.listdir(directory or ".") if gfile.isdir(directory or ".") else []
    files = (path + entry[len(name) :] for entry in names if own.fullmatch(entry))
    return [file for file in files if not gfile.isdir(file)]


def modified(path: str) -> float | None:
    """When the checkpoint was written, or None if there is none."""
    for file in (path + ".index", os.path.join(path, "saved_model.pb"), path):
        if is_local(file) and os.path.exists(file):
            return os.stat(file).st_mtime  # gfile rounds this to seconds
        if not is_local(file) and exists(file):
            return gfile.stat(file).mtime_nsec / 1e9
    return None


def listed_in(directory: str) -> list[str]:
    """The checkpoints in a directory's `checkpoint` file, newest first."""
    state = tf.train.get_checkpoint_state(directory or ".")
    return list(state.all_model_checkpoint_paths)[::-1] if state else []


def list_in(directory: str, names: Sequence[str]) -> None:
    """Makes `tf.train.latest_checkpoint(directory)` give the last of `names`."""
    names = [name for name in names if exists(os.path.join(directory, name + ".index"))]
    if names:
        state = v1.train.generate_checkpoint_state_proto("", names[-1], names)
        with gfile.GFile(os.path.join(directory, "checkpoint"), "w") as file:
            file.write(str(state))


def copy(paths: Sequence[str], directory: str) -> None:
    """Copies everything before it replaces anything, so that a full disk spares an earlier copy."""
    targets = {
        part: os.path.join(directory, os.path.basename(path)) + part[len(path) :]
        for path in paths
        for part in parts(path)
    }
    try:
        for source, target in targets.items():
            gfile.makedirs(os.path.dirname(target))
            _copy_file(source, target + ".partial")
        for target in targets.values():
            gfile.rename(target + ".partial", target, overwrite=True)
    finally:
        for target in targets.values():
            if exists(target + ".partial"):
                gfile.remove(target + ".partial")


def remove(path: str) -> None:
    if _is_directory(path):
        gfile.rmtree(path)
    for part in parts(path):
        gfile.remove(part)


def is_sound(path: str, masks: int) -> bool:
    """Whether it has no NaN, and Inf in no more than `masks` of its tensors."""
    if not parts(path):
        return False
    for array in _arrays(path):
        array = array if array.dtype.kind in "fc" else array.astype(np.float32)  # bfloat16
        if not np.isfinite(array).all():
            masks -= 1
            if masks < 0 or np.isnan(array).any():
                return False
    return True


def _is_directory(path: str) -> bool:
    return gfile.isdir(path) and not exists(path + ".index")


def _copy_file(source: str, target: str) -> None:
    """A local copy keeps its time, by which the report dates it."""
    if not is_local(source):
        gfile.copy(source, target, overwrite=True)
        return
    # A copy that was cut short may have left a link here, through which we must not write.
    with contextlib.suppress(FileNotFoundError):
        os.remove(target)
    # TensorFlow renames a new data file into place, so a second name will do for a copy. That
    # does not hold for the index, which a sharded save rewrites where it is.
    if re.search(rf"{_DATA_FILE}$", source):
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)
    with contextlib.suppress(OSError):  # a mounted bucket may have no times to set
        shutil.copystat(source, target)


def _arrays(path: str) -> Iterator[np.ndarray]:
    if _is_directory(path):
        path = os.path.join(path, "variables", "variables")
    if exists(path + ".index"):
        reader = tf.train.load_checkpoint(path)
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if dtype.is_floating or dtype.is_complex:
                yield np.asarray(reader.get_tensor(name))
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as weights:
            yield from _hdf5_arrays(weights)
    else:
        yield from _hdf5_arrays(path)


def _hdf5_arrays(source: str | IO[bytes]) -> Iterator[np.ndarray]:
    import h5py  # a dependency of Keras, which wrote the file

    with h5py.File(source, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            if isinstance(file[name], h5py.Dataset) and file[name].dtype.kind in "fc":
                yield np.asarray(file[name][()])
