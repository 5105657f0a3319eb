"""Finds the values that stand out in a batch, and the bad samples in the arrays given to `fit`."""

from __future__ import annotations

import time
from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from ..._core import blowup
from . import arrays, phrases

_MOST_NAMED = 10
_SECONDS = 3.0
_CHUNK = 1 << 20
"""An array may be on a disk, so it is searched so many values at a time."""


def extreme(batch: Mapping[str, np.ndarray]) -> tuple[str, str] | None:
    """The input with the value that is furthest beyond its column's, and a sentence about that."""
    found = []
    for name, array in batch.items():
        values = arrays.widened(array)
        if values.dtype.kind == "f" and values.ndim and values.size and np.isfinite(values).all():
            columns = abs(values).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
            usual = np.median(columns, 0)
            ratios = (columns / np.maximum(usual, 1)).reshape(values.shape)
            index = np.unravel_index(ratios.argmax(), values.shape)
            place = f"{name} reaches {values[index]:.6g}{phrases.at_index(index)}"
            median = usual[index[-1] if values.ndim > 1 else 0]
            found.append((ratios[index], name, f"{place}, where the median size is {median:.3g}."))
    ratio, name, sentence = max(found, default=(0, "", ""))
    return (name, sentence) if ratio >= blowup.FACTOR else None


def bad_rows(batch: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Whether each row holds NaN or Inf. None if none does, or if the inputs differ in length."""
    if len({array.shape[:1] for array in batch.values()}) != 1:
        return None
    masks = [_by_row(array) for array in batch.values() if array.ndim]
    return np.any(masks, 0) if np.any(masks) else None


def in_given_arrays(given: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """A sentence for each array that holds NaN or Inf, with the indices of those samples."""
    deadline = time.monotonic() + _SECONDS
    for name, array in given:
        shape = tuple(getattr(array, "shape", ()))
        if not (shape and hasattr(array, "__array__")) or 0 in shape or None in shape:
            continue
        step = max(_CHUNK // int(np.prod(shape[1:])), 1)
        found: list[int] = []
        searched = 0
        while searched < shape[0] and time.monotonic() < deadline:
            part = np.asarray(getattr(array, "iloc", array)[searched : searched + step])
            found += (searched + np.flatnonzero(_by_row(part))).tolist()
            searched += step
        if found:
            places = phrases.listed(list(map(str, found)), _MOST_NAMED)
            among = f", among its first {searched:,}" if searched < shape[0] else ""
            nouns = ("position", "positions") if hasattr(array, "iloc") else ("index", "indices")
            at = phrases.by_number(found, *nouns)
            yield f"The {name} given to fit has NaN or Inf at {at} {places}{among}."


def _by_row(array: np.ndarray) -> np.ndarray:
    """A table of mixed columns holds objects, among which only a NaN differs from itself."""
    is_bad = array != array if array.dtype == object else arrays.not_finite(array)
    return np.asarray(np.reshape(is_bad, [len(array), -1]).any(1))
