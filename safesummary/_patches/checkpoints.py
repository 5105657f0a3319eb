"""Keeps the last checkpoint with finite weights out of reach of a diverged run's saves."""

from __future__ import annotations

import os
import re
import weakref
import zipfile
from typing import Any, Callable, Iterable, Iterator

import numpy as np

from .._core import ledger, options
from .._core.guard import guard
from .._tf import tf, v1

DIRECTORY = "last_finite"

gfile = tf.io.gfile

_last_finite: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
"""By saver: its last finite checkpoint, or None once that has been kept."""

_newest: list[str] = []


def last_finite() -> str | None:
    """Where the newest finite checkpoint that this process saved or kept can be found."""
    return _newest[-1] if _newest else None


def protect(
    saver: Any,
    weights: Callable[[], Iterable[Any]],
    at_risk: Callable[[], list[str]],
    save: Callable[[], Any],
    saved_to: Callable[[Any], Any] = lambda result: result,
) -> Any:
    """Runs `save()`, but first keeps the last finite checkpoint if `weights()` are not finite.

    Args:
        saver: the object that saves.
        weights: gives the trainable weights, as arrays.
        at_risk: gives the checkpoints that are already on disk, newest first. They are read
            only if this saver has made no finite one, as after a restart.
        save: the program's own save, whose result and errors pass through.
        saved_to: gives the checkpoint's path from that result, or None if nothing was saved.
    """
    if not options.current().keep_last_finite:
        return save()
    finite = False
    with _guard():
        finite = all(map(is_finite, weights()))
        if not finite and _last_finite.get(saver, "") is not None:
            known, _last_finite[saver] = _last_finite.get(saver), None
            _keep(known if known and _parts(known) else next(filter(_is_sound, at_risk()), None))
    result = save()
    with _guard():
        path = saved_to(result) if finite else None
        if isinstance(path, (str, bytes, os.PathLike)):
            _last_finite[saver] = os.fsdecode(path)
            _newest[:] = [os.fsdecode(path)]
    return result


def is_finite(array: Any) -> bool:
    array = np.asarray(array)
    if array.dtype.kind in "biuSUO":
        return True
    return bool(np.isfinite(array if array.dtype.kind in "fc" else array.astype(np.float32)).all())


def listed_in(directory: str) -> list[str]:
    """The checkpoints in a directory's `checkpoint` file, newest first."""
    state = tf.train.get_checkpoint_state(directory or ".")
    return list(state.all_model_checkpoint_paths)[::-1] if state else []


def _guard() -> guard:
    return guard(DIRECTORY, "checkpoint", "the save itself goes ahead", lenient=True)


def _keep(path: str | None) -> None:
    if path is None:
        if ledger.is_news(DIRECTORY, "none"):
            ledger.say("saving weights that are not finite, with no finite checkpoint to keep.")
        return
    path = path.rstrip("/")
    directory = os.path.join(os.path.dirname(path), DIRECTORY)
    kept = os.path.join(directory, os.path.basename(path))
    # Copy everything before replacing anything, so that a full disk spares an earlier copy.
    copies = {part: kept + part[len(path) :] for part in _parts(path)}
    for source, target in copies.items():
        gfile.makedirs(os.path.dirname(target))
        gfile.copy(source, target + ".partial", overwrite=True)
    for target in copies.values():
        gfile.rename(target + ".partial", target, overwrite=True)
    if gfile.exists(kept + ".index"):  # so that tf.train.latest_checkpoint(directory) finds it
        state = v1.train.generate_checkpoint_state_proto("", os.path.basename(kept))
        with gfile.GFile(os.path.join(directory, "checkpoint"), "w") as file:
            file.write(str(state))
    _newest[:] = [kept]
    if ledger.is_news(kept, "kept"):
        ledger.say(f"saving weights that are not finite; kept the last finite checkpoint as {kept}")


def _parts(path: str) -> list[str]:
    """The files of a checkpoint, which is a prefix, a file or a directory."""
    path = path.rstrip("/")
    if gfile.isdir(path) and not gfile.exists(path + ".index"):
        return [os.path.join(top, name) for top, _, names in gfile.walk(path) for name in names]
    directory, name = os.path.split(path)
    own = re.compile(re.escape(name) + r"(\.index|\.meta|\.data-\d+-of-\d+)?")
    names = gfile.listdir(directory or ".") if gfile.isdir(directory or ".") else []
    files = (path + each[len(name) :] for each in names if own.fullmatch(each))
    return [file for file in files if not gfile.isdir(file)]


def _is_sound(path: str) -> bool:
    """A file does not say which of its tensors are trainable, so all must be finite."""
    return bool(_parts(path)) and all(map(is_finite, _arrays(path)))


def _arrays(path: str) -> Iterator[Any]:
    if gfile.isdir(path) and not gfile.exists(path + ".index"):
        path = os.path.join(path, "variables", "variables")
    if gfile.exists(path + ".index"):
        reader = tf.train.load_checkpoint(path)
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if dtype.is_floating or dtype.is_complex:
                yield reader.get_tensor(name)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as weights:
            yield from _hdf5_arrays(weights)
    else:
        yield from _hdf5_arrays(path)


def _hdf5_arrays(source: Any) -> Iterator[Any]:
    import h5py  # a dependency of Keras, which wrote the file

    with h5py.File(source, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            if isinstance(file[name], h5py.Dataset) and file[name].dtype.kind in "fc":
                yield file[name][()]
