"""Runs a step's ops again, one at a time, and notes what each result held."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple

import numpy as np

from .._core.guard import explain
from .._tf import eagerly, graphs, tf, unobserved
from .._tf.types import Op, Tensor
from .plan import Plan


class Facts(NamedTuple):
    """Of one tensor. The range is that of its finite values, or None if it has none."""

    nan: bool = False
    posinf: bool = False
    neginf: bool = False
    zero: bool = False
    range: tuple[float, float] | None = None
    rows: tuple[int, ...] = ()
    """Along the first axis, those that are not finite."""
    constant: bool = False
    """Whether it depends on neither the batch nor the weights."""
    own_fault: bool = False
    """Whether it would not be finite even without the -Inf that its op was given."""

    @property
    def bad(self) -> bool:
        return self.nan or self.posinf or self.neginf

    @property
    def like_a_mask(self) -> bool:
        return self.neginf and not (self.nan or self.posinf)


class Replay(NamedTuple):
    facts: dict[str, Facts]
    """By the name of the tensor. What could not be computed is absent."""
    problem: str | None
    """Why some of the plan could not be run."""


def run(plan: Plan, given: Mapping[str, np.ndarray]) -> Replay:
    """`given` holds the sources by name, and any other tensor that a Session was fed."""
    if not plan.pure and not plan.sources:
        return Replay({}, None)
    missing = any(source.name not in given for source in plan.sources)
    problem = "its batch was too large to set aside under XLA" if missing else None
    facts = {each.name: describe(given[each.name]) for each in plan.sources if each.name in given}
    values: dict[str, Tensor] = {}
    readers = collections.Counter(tensor.name for op in plan.pure for tensor in op.inputs)

    def take(tensor: Tensor) -> Tensor | None:
        """Lets go of a value at its last use, to need no more memory than the step did."""
        name, dtype = tensor.name, tensor.dtype.base_dtype
        readers[name] -= 1
        if name in given:
            return tf.constant(np.asarray(given[name]).astype(dtype.as_numpy_dtype))
        return values.get(name) if readers[name] else values.pop(name, None)

    with eagerly(), unobserved():
        for op in plan.pure:
            inputs = [take(tensor) for tensor in op.inputs]
            fed = {
                each.name: describe(given[each.name]) for each in op.outputs if each.name in given
            }
            if fed or any(value is None for value in inputs):
                facts.update(fed)
                continue
            try:
                results = _run_op(op, inputs, [facts[t.name] for t in op.inputs], plan.compiled)
            except Exception as error:  # what does not depend on this op may still tell
                problem = problem or f"{op.type} failed ({explain(error)})"
                continue
            for output, (value, found) in zip(op.outputs, results):
                facts[output.name] = found
                if readers[output.name]:
                    values[output.name] = value
    return Replay(facts, problem)


def describe(value: np.ndarray | Tensor | float) -> Facts:
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return Facts()
    array = array.astype(np.float32) if array.itemsize < 4 else array
    bad = ~np.isfinite(array)
    good = array[~bad] if bad.any() else array
    return Facts(
        nan=bool(np.isnan(array[bad]).any()),
        posinf=bool((array[bad] == np.inf).any()),
        neginf=bool((array[bad] == -np.inf).any()),
        zero=not good.all(),
        range=(float(good.min()), float(good.max())) if good.size else None,
        rows=tuple(np.flatnonzero(bad.any(tuple(range(1, bad.ndim)))).tolist()) if bad.ndim else (),
    )


def _run_op(
    op: Op, inputs: list[Tensor], known: list[Facts], compiled: bool
) -> list[tuple[Tensor, Facts]]:
    # From the same seed, XLA's stateless generators give other numbers than TensorFlow's own.
    jit = compiled and op.type.startswith("Stateless")
    outputs = graphs.run_again(op, inputs, jit)
    constant = all(each.constant for each in known)
    found = [describe(output)._replace(constant=constant) for output in outputs]
    spoilt = [each for each in known if each.bad]
    if spoilt and all(each.like_a_mask for each in spoilt) and any(each.bad for each in found):
        unmasked = [
            tf.where(tf.math.is_finite(value), value, tf.ones_like(value)) if each.bad else value
            for value, each in zip(inputs, known)
        ]
        again = graphs.run_again(op, unmasked, jit)
        found = [each._replace(own_fault=describe(new).bad) for each, new in zip(found, again)]
    return list(zip(outputs, found))
