"""Packs a step's sources into a few vectors, so that they can outlive the step."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

import numpy as np

from .._tf import tf
from .._tf.types import DType, Tensor
from .plan import WEIGHT_READS

ASSUMED_LENGTH = 1024
MOST_ASSUMED = 1 << 24
"""XLA needs each vector's size before it knows the batch's. This many values bound the guess."""
_MOST_AXES = 15


class Pack(NamedTuple):
    """A kind of vector. Traces of one step differ only in the batch, so they share the weights'."""

    content: str
    dtype: DType
    capacity: int | None


class Evidence:
    def __init__(self, sources: Sequence[Tensor], fixed_size: bool) -> None:
        self._unshaped = [each for each in sources if not each.shape.is_fully_defined()]
        groups = collections.defaultdict(list)
        # What may not fit goes last.
        for source in sorted(sources, key=lambda each: not each.shape.is_fully_defined()):
            content = "weights" if source.op.type in WEIGHT_READS else "batch"
            groups[content, _carrier(source.dtype.base_dtype)].append(source)
        self._groups = list(groups.values())
        self.packs = [
            Pack(*key, _capacity(group) if fixed_size else None) for key, group in groups.items()
        ]
        if self._unshaped:
            capacity = len(self._unshaped) * (1 + _MOST_AXES)
            self.packs.append(Pack("shapes", tf.int64, capacity if fixed_size else None))

    def pack(self) -> list[Tensor]:
        """A vector for each of `packs`."""
        shapes = [tf.shape(source, out_type=tf.int64) for source in self._unshaped]
        header = [part for shape in shapes for part in (tf.size(shape), shape)]
        return [_join(parts, pack) for parts, pack in zip([*self._groups, header], self.packs)]

    def unpack(self, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The value of each source that fitted, by name."""
        header = iter(vectors[-1].tolist() if self._unshaped else ())
        shapes = {each.name: [next(header) for _ in range(next(header))] for each in self._unshaped}
        values = {}
        for group, vector in zip(self._groups, vectors):
            stop = 0
            for source in group:
                shape = shapes[source.name] if source.name in shapes else source.shape.as_list()
                start, stop = stop, stop + int(np.prod(shape))
                if stop <= vector.size:
                    values[source.name] = vector[start:stop].reshape(shape)
        return values


def _carrier(dtype: DType) -> DType:
    """A type that holds `dtype` exactly, and that a GPU keeps in its own memory, unlike int32."""
    if dtype.size <= 2 or dtype == tf.float32:
        return tf.float32
    return tf.float64 if dtype.is_floating else tf.int64


def _capacity(group: list[Tensor]) -> int:
    known = assumed = 0
    for shape in (source.shape for source in group):
        if shape.is_fully_defined():
            known += shape.num_elements()
        elif shape.rank is None:
            assumed += MOST_ASSUMED
        else:
            assumed += np.prod([axis or ASSUMED_LENGTH for axis in shape.as_list()], dtype=float)
    return known + int(min(assumed, MOST_ASSUMED))


def _join(parts: list[Tensor], pack: Pack) -> Tensor:
    flat = tf.constant([-1])
    if pack.capacity is None:  # or one v1 variable alone would be shared, and not copied
        parts = [*parts, tf.zeros([1], pack.dtype)]
    vector = tf.concat([tf.reshape(tf.cast(part, pack.dtype), flat) for part in parts], 0)
    if pack.capacity is None or vector.shape.as_list() == [pack.capacity]:
        return vector
    vector = vector[: pack.capacity]
    return tf.reshape(tf.pad(vector, [[0, pack.capacity - tf.size(vector)]]), [pack.capacity])
