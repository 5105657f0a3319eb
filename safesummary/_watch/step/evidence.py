"""Packs a step's sources into a few variables, so that they can outlive the step."""

from __future__ import annotations

import collections
from typing import Sequence

import numpy as np

from ..._tf import in_xla, tf, xla
from ..._tf.training import graphs
from ..._tf.types import DType, Tensor
from ..replay.plan import Source
from ..stores import Pack, Stores
from . import placement

ASSUMED_LENGTH = 1024
MOST_ASSUMED = 1 << 24
"""XLA needs each vector's size before it knows the batch's. This many values bound the guess."""
_MOST_AXES = 15


class Evidence:
    """The layout of one step's sources in vectors.

    Attributes:
        packs: the kind of each vector. The last holds the shapes that the graph does not know.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        shaped = [source for source in sources if source.spec.shape.is_fully_defined()]
        self._unshaped = [source for source in sources if not source.spec.shape.is_fully_defined()]
        groups = collections.defaultdict(list)
        apart = []
        for source in shaped + self._unshaped:  # what may not fit goes last
            content = "weights" if source.variable else "batch"
            if placement.avoids_branches() and _can_stand_apart(source):
                apart.append(source)
            else:
                groups[content, _carrier(source.spec.dtype)].append(source)
        self._groups = [*([source] for source in apart), *groups.values()]
        self.packs = []
        seen: collections.Counter[int] = collections.Counter()
        for source in apart:
            owner = source.identity if source.variable else 0
            seen[owner] += 1
            spec = source.spec
            self.packs.append(Pack((owner, seen[owner]), spec.dtype, tuple(spec.shape), False))
        for key, group in groups.items():
            self.packs.append(Pack(*key, (_capacity(group),) if in_xla() else None))
        if self._unshaped:
            capacity = len(self._unshaped) * (1 + _MOST_AXES)
            self.packs.append(Pack("shapes", tf.int64, (capacity,) if in_xla() else None))

    def pack(self) -> list[Tensor]:
        """A vector for each of `packs`."""
        values = [[source.value() for source in group] for group in self._groups]
        shapes = [tf.shape(source.value(), out_type=tf.int64) for source in self._unshaped]
        header = [part for shape in shapes for part in (tf.size(shape), shape)]
        return [_join(parts, pack) for parts, pack in zip([*values, header], self.packs)]

    def unpack(self, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The value of each source that fitted, by its key."""
        header = iter(vectors[-1].tolist() if self._unshaped else ())
        shapes = {x.key: [next(header) for _ in range(next(header))] for x in self._unshaped}
        values = {}
        for group, vector in zip(self._groups, vectors):
            stop = 0
            for source in group:
                shape = shapes[source.key] if source.key in shapes else source.spec.shape.as_list()
                start = stop
                stop += int(np.prod(shape))
                if stop <= vector.size:
                    value = vector.reshape(-1)[start:stop].reshape(shape)
                    values[source.key] = value.astype(source.spec.dtype.as_numpy_dtype)
        return values


class StoredEvidence(Evidence):
    """That of a traced step, which keeps it in variables of the `stores` for its `purpose`."""

    def __init__(
        self, sources: Sequence[Source], stores: Stores, home: str, purpose: str = "alarm"
    ) -> None:
        super().__init__(sources)
        own = (pack._replace(content=(purpose, pack.content)) for pack in self.packs)
        self._vectors = [stores.vector(pack, home) for pack in own]

    def keep_if(self, wanted: Tensor) -> Tensor:
        """Sets the sources aside if `wanted`. Returns a tensor that waits for that."""

        def keep() -> Tensor:
            done = [v.assign(new, read_value=False) for v, new in zip(self._vectors, self.pack())]
            with tf.control_dependencies(done):
                return tf.constant(False)

        if not in_xla():
            return graphs.cond(wanted, keep, lambda: tf.constant(False))
        if not placement.avoids_branches():
            # XLA copies every variable that one branch of a cond assigns. A loop updates in place.
            return tf.while_loop(lambda go: go, lambda _: [keep()], [wanted])[0]
        # A GPU's memory is fast enough to write the old values again at every step.
        for vector, new in zip(self._vectors, self.pack()):
            vector.assign(tf.where(wanted, new, vector), read_value=False)
        return wanted

    def read(self) -> dict[str, np.ndarray]:
        return self.unpack([vector.numpy() for vector in self._vectors])


def _can_stand_apart(source: Source) -> bool:
    """Whether it can have a variable like itself.

    XLA then keeps a weight in the kernel that updates it. To join it to others, XLA would copy it.
    """
    return source.spec.dtype.is_floating and source.spec.shape.is_fully_defined()


def _carrier(dtype: DType) -> DType:
    """A type that holds `dtype` exactly, and that a GPU keeps in its own memory, unlike int32."""
    if dtype == tf.string:
        return dtype
    if dtype.size <= 2 or dtype == tf.float32:
        return tf.float32
    return tf.float64 if dtype.is_floating else tf.int64


def _capacity(group: list[Source]) -> int:
    known = 0
    assumed = 0
    for shape in (source.spec.shape for source in group):
        if shape.is_fully_defined():
            known += shape.num_elements()
        elif shape.rank is None:
            assumed += MOST_ASSUMED
        else:
            assumed += np.prod([axis or ASSUMED_LENGTH for axis in shape.as_list()], dtype=float)
    return known + int(min(assumed, MOST_ASSUMED))


def _join(parts: list[Tensor], pack: Pack) -> Tensor:
    if not pack.is_vector:
        return parts[0]
    flat = tf.constant([-1])
    if pack.shape is None:  # or one v1 variable alone would be shared, and not copied
        parts = [*parts, tf.zeros([1], pack.dtype)]
    vector = tf.concat([tf.reshape(xla.cast(part, pack.dtype), flat) for part in parts], 0)
    if pack.shape is None or vector.shape == pack.shape:
        return vector
    (capacity,) = pack.shape
    vector = vector[:capacity]
    return tf.reshape(tf.pad(vector, [[0, capacity - tf.size(vector)]]), [capacity])
