"""Finds the variables that hold NaN or Inf, on their own devices. Only scalars reach the host."""

from __future__ import annotations

import collections
import contextlib
from typing import Callable, Hashable, Iterator, List, NamedTuple, Sequence

import numpy as np

from .. import _tf
from .._tf import tf, training, v1
from .._tf.training import Variable
from .._tf.types import Graph, Tensor

_MOST_ADDED = 1 << 18
"""Variables up to this size are added together first, which takes the memory of one of them."""


Run = Callable[[List[Tensor]], List[np.ndarray]]


class Spoiled(NamedTuple):
    variable: Variable
    nan: bool
    posinf: bool


def spoiled(
    variables: Sequence[Variable], session: v1.Session | None, run: Run | None
) -> list[Spoiled]:
    """A sum is finite only if all its terms are, so sound variables are read once, in one run."""
    groups: dict[Hashable, list[Variable]] = collections.defaultdict(list)
    for variable in variables:
        size = variable.shape.num_elements()
        is_small = size is not None and size <= _MOST_ADDED
        kind = (variable.device, variable.dtype.base_dtype, *variable.shape) if is_small else None
        groups[repr(kind) if kind else id(variable)].append(variable)
    totals = _evaluate(_total, list(groups.values()), session, run)
    suspects = [
        [variable]
        for group, total in zip(groups.values(), totals)
        if not np.isfinite(np.complex128(total.item()))
        for variable in group
    ]
    found = zip(suspects, _evaluate(_kinds, suspects, session))
    return [Spoiled(group[0], *map(bool, kinds[:2])) for group, kinds in found if kinds.any()]


def _total(values: list[Tensor]) -> Tensor:
    return tf.reduce_sum(tf.add_n(values) if len(values) > 1 else values[0])


def _kinds(values: list[Tensor]) -> Tensor:
    """Whether there is a NaN, a +Inf, and any Inf."""
    (x,) = values
    x = tf.stack([tf.math.real(x), tf.math.imag(x)]) if x.dtype.is_complex else x
    x = tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x  # not every version can test it
    kinds = tf.math.is_nan(x), x > x.dtype.max, tf.math.is_inf(x)
    return tf.stack([tf.reduce_any(kind) for kind in kinds])


def _evaluate(
    measure: Callable[[list[Tensor]], Tensor],
    groups: list[list[Variable]],
    session: v1.Session | None,
    run: Run | None = None,
) -> list[np.ndarray]:
    def build(group: list[Variable]) -> Tensor:
        with tf.device(group[0].device):
            return measure([training.read(variable) for variable in group])

    if not groups:
        return []
    with _tf.unobserved():
        if session is None:
            results = [build(group) for group in groups]  # all are under way before the first wait
            return [np.asarray(result) for result in results]
        with _extending(session.graph) as built:
            keys = [(measure, *(variable.name for variable in group)) for group in groups]
            built.update({key: build(g) for key, g in zip(keys, groups) if key not in built})
        return list(map(np.asarray, (run or session.run)([built[key] for key in keys])))


@contextlib.contextmanager
def _extending(graph: Graph) -> Iterator[dict[Hashable, Tensor]]:
    """Gives the checks that `graph` already has, and lets more be added even if it is finalized."""
    holder = _tf.attached(graph, "weight_checks")
    holder[:] = holder or [{}]
    scope = graph.name_scope("safesummary_check/")
    with training.unfinalized(graph), graph.as_default(), graph.control_dependencies(None), scope:
        yield holder[0]
