"""The small pieces of a finding's sentences: lists, and places in an array."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np

from .facts import Facts, widened

MOST_LISTED = 5


def bad_places(value: np.ndarray, is_batch: bool) -> str:
    """Which rows and columns are not finite. With more axes, the columns are those of the last."""
    bad = ~np.isfinite(widened(value))
    if not bad.ndim:
        return ""
    if not is_batch:
        places = np.argwhere(bad)
        if len(places) > MOST_LISTED or bad.all():
            return f" in {len(places)} of its {bad.size} values"
        return " at " + listed([str(each.tolist()) for each in places])
    parts = [bad_along(bad, 0, "row")]
    if bad.ndim > 1 and bad.shape[-1] > 1:
        parts.append(bad_along(bad, bad.ndim - 1, "column" if bad.ndim == 2 else "feature"))
    if bad.ndim == 3 and bad.shape[1] > 1:
        parts.insert(1, bad_along(bad, 1, "position"))
    return " in " + ", in ".join(parts)


def bad_along(bad: np.ndarray, axis: int, noun: str) -> str:
    found = np.flatnonzero(bad.any(tuple(n for n in range(bad.ndim) if n != axis))).tolist()
    if len(found) == bad.shape[axis] > 1:
        return f"all {len(found)} {noun}s"
    return f"{noun}{'s' * (len(found) > 1)} {listed(list(map(str, found)))}"


def place_of(index: Sequence[np.intp]) -> str:
    if len(index) > 2:
        return f" at {list(map(int, index))}"
    return "".join(f"{words} {number}" for words, number in zip((" in row", ", column"), index))


def not_finite(names: Iterable[str], norms: np.ndarray) -> list[str]:
    return [name for name, norm in zip(names, norms) if not np.isfinite(norm)]


def is_finite(array: np.ndarray) -> bool:
    values = widened(array)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def kinds(facts: Facts) -> str:
    return listed([kind for kind, there in zip(("NaN", "+Inf", "-Inf"), facts) if there])


def by_number(items: Sequence[object], one: str = "is", many: str = "are") -> str:
    return one if len(items) == 1 else many


def ending_with(items: list[str]) -> str:
    return f", with {listed(items, len(items))}." if items else "."


def listed(items: list[str], most: int = MOST_LISTED) -> str:
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
