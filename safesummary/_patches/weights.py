"""Finds the variables that hold NaN or Inf, and the weights' size, on their own devices."""

from __future__ import annotations

import collections
import contextlib
from typing import Callable, Dict, Hashable, Iterator, List, NamedTuple, Sequence

import numpy as np

from .. import _tf
from .._tf import tf, v1
from .._tf.training import private_state
from .._tf.training.private_state import Variable
from .._tf.types import Graph, Tensor

_MOST_ADDED = 1 << 18
"""Variables up to this size are added together first, which takes the memory of one of them."""


Run = Callable[[List[Tensor]], List[np.ndarray]]


class Spoiled(NamedTuple):
    variable: Variable
    nan: bool
    posinf: bool


class Inspection(NamedTuple):
    spoiled: list[Spoiled]
    size: float
    """The largest trainable weight's magnitude. Small ones of a shape count by their mean."""


def inspect(
    variables: Sequence[Variable], session: v1.Session | None, run: Run | None
) -> Inspection:
    """A sum is finite only if all its terms are, so sound variables are judged in one run."""
    groups: dict[Hashable, list[Variable]] = collections.defaultdict(list)
    for variable in variables:
        size = variable.shape.num_elements()
        is_small = size is not None and size <= _MOST_ADDED
        kind = (variable.device, variable.trainable, variable.dtype.base_dtype, variable.shape)
        groups[repr(kind) if is_small else id(variable)].append(variable)
    results = _evaluate(_total_and_range, list(groups.values()), session, run)
    figures = [
        np.abs(np.array(result.reshape(-1).tolist(), np.complex128)) / len(group)
        for group, result in zip(groups.values(), results)
    ]
    suspects = [
        [variable]
        for group, result in zip(groups.values(), figures)
        if not np.isfinite(result[0])
        for variable in group
    ]
    found = zip(suspects, _evaluate(_kinds, suspects, session))
    return Inspection(
        [Spoiled(group[0], *map(bool, kinds[:2])) for group, kinds in found if kinds.any()],
        float(max((x for result in figures for x in result[1:] if np.isfinite(x)), default=0)),
    )


def _total_and_range(group: list[Variable]) -> Tensor:
    """The range is only that of real, trainable weights."""
    values = list(map(private_state.read, group))
    added = tf.add_n(values) if len(values) > 1 else values[0]
    total = tf.reduce_sum(added)
    if not group[0].trainable or added.dtype.is_complex or added.shape.num_elements() == 0:
        return total
    return tf.stack([total, tf.reduce_min(added), tf.reduce_max(added)])


def _kinds(group: list[Variable]) -> Tensor:
    """Whether there is a NaN, a +Inf, and any Inf."""
    x = private_state.read(group[0])
    x = tf.stack([tf.math.real(x), tf.math.imag(x)]) if x.dtype.is_complex else x
    x = tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x  # not every version can test it
    kinds = tf.math.is_nan(x), x > x.dtype.max, tf.math.is_inf(x)
    return tf.stack([tf.reduce_any(kind) for kind in kinds])


def _evaluate(
    measure: Callable[[list[Variable]], Tensor],
    groups: list[list[Variable]],
    session: v1.Session | None,
    run: Run | None = None,
) -> list[np.ndarray]:
    def build(group: list[Variable]) -> Tensor:
        with tf.device(group[0].device):
            return measure(group)

    if not groups:
        return []
    with _tf.without_op_callbacks():
        if session is None:
            results = [build(group) for group in groups]  # all are under way before the first wait
            return [np.asarray(result) for result in results]
        with _extending(session.graph) as built:
            keys = [(measure, *(variable.name for variable in group)) for group in groups]
            built.update({key: build(g) for key, g in zip(keys, groups) if key not in built})
        return list(map(np.asarray, (run or session.run)([built[key] for key in keys])))


class _Checks(Dict[Hashable, Tensor]):
    """The checks that have been added to one graph."""


@contextlib.contextmanager
def _extending(graph: Graph) -> Iterator[_Checks]:
    """Gives the checks that `graph` already has, and lets more be added even if it is finalized."""
    scope = graph.name_scope("safesummary_check/")
    unfinalized = private_state.unfinalized(graph)
    with unfinalized, graph.as_default(), graph.control_dependencies(None), scope:
        yield _tf.state_of(graph, _Checks)
