"""The small pieces of a finding's sentences: lists, places in an array, and places in the code."""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Sequence

import numpy as np

from ..._core import tags
from ..types import Code, Facts, Place, SourceLine
from . import arrays

MOST_LISTED = 5

_PLAIN_NAMES = {
    **dict.fromkeys(("Select", "SelectV2"), "tf.where"),
    **dict.fromkeys(("While", "StatelessWhile", "Exit"), "a loop"),
    **dict.fromkeys(("If", "StatelessIf", "Case", "Merge"), "a cond"),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), "a nested function"),
    **dict.fromkeys(("PyFunc", "PyFuncStateless", "EagerPyFunc"), "a Python function"),
}


def paragraph(lines: Iterable[str]) -> str:
    return "\n  ".join(map(tags.printable, lines))


def listed(items: Sequence[str], most: int = MOST_LISTED) -> str:
    """Such as "a, b and 3 more"."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def quoted(names: Iterable[str]) -> str:
    return listed([f"'{name}'" for name in names])


def by_number(items: Sequence[object], one: str = "is", many: str = "are") -> str:
    return one if len(items) == 1 else many


def kinds(facts: Facts) -> str:
    """Such as "NaN and -Inf"."""
    found = {"NaN": facts.nan, "+Inf": facts.posinf, "-Inf": facts.neginf}
    return listed([kind for kind, is_there in found.items() if is_there])


def names_not_finite(names: Iterable[str], norms: np.ndarray) -> list[str]:
    return [name for name, norm in zip(names, norms) if not np.isfinite(norm)]


def bad_places(value: np.ndarray, is_batch: bool) -> str:
    """Which rows and columns are not finite. With more axes, the columns are those of the last."""
    bad = arrays.not_finite(value)
    if not bad.ndim:
        return ""
    if not is_batch:
        places = np.argwhere(bad)
        if len(places) > MOST_LISTED or bad.all():
            return f" in {len(places)} of its {bad.size} values"
        return " at " + listed([str(place.tolist()) for place in places])
    parts = [bad_along(bad, 0, "row")]
    if bad.ndim == 3 and bad.shape[1] > 1:
        parts.append(bad_along(bad, 1, "position"))
    if bad.ndim > 1 and bad.shape[-1] > 1:
        parts.append(bad_along(bad, bad.ndim - 1, "column" if bad.ndim == 2 else "feature"))
    return " in " + ", in ".join(parts)


def bad_along(bad: np.ndarray, axis: int, noun: str) -> str:
    """Such as "rows 1 and 3"."""
    other_axes = tuple(other for other in range(bad.ndim) if other != axis)
    found = [str(index) for index in np.flatnonzero(bad.any(other_axes))]
    if len(found) == bad.shape[axis] > 1:
        return f"all {len(found)} {noun}s"
    return f"{by_number(found, noun, noun + 's')} {listed(found)}"


def at_index(index: Sequence[np.intp]) -> str:
    if len(index) > 2:
        return f" at {list(map(int, index))}"
    return "".join(f"{words} {number}" for words, number in zip((" in row", ", column"), index))


def at_op(opening: str, place: Place) -> Iterator[str]:
    """A sentence that starts with `opening` and names the op, and then the line of code."""
    name = _PLAIN_NAMES.get(place.op, place.op)
    layer = place.stock_layer
    if layer is None:
        return located(f"{opening} {name},", place)
    subject = f"{opening} layer '{layer.name}' ({layer.kind}), in its op {name},"
    return located(subject, place._replace(layer=None, scope=""), before_line=", reached from:")


def located(opening: str, place: Place, before_line: str = ":") -> Iterator[str]:
    """A sentence that starts with `opening` and says what is around `place`, and then its line."""
    around = list(dict.fromkeys(place.nesting))
    if place.layer:
        around.append(f"layer '{place.layer.name}'")
    elif place.scope:
        around.append(f"scope '{place.scope}'")
    sentence = " ".join([opening, *(f"in {part}," for part in around)]).rstrip(",")
    return _with_line(sentence, place.line, before_line)


def at_code(opening: str, code: Code) -> Iterator[str]:
    return _with_line(f"{opening} {code.name}", code.line, ":")


def _with_line(sentence: str, line: SourceLine | None, before_line: str) -> Iterator[str]:
    if line is None:
        yield sentence + "."
        return
    yield sentence + before_line
    yield f"  {os.path.basename(line.file)}:{line.number}  {line.text}".rstrip()
