"""Turns what many summaries need on the host into a few tensors, and back."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Hashable, NamedTuple, Sequence, Tuple

import numpy as np

from .. import _tf
from .._tf import devices, tf
from .._tf.types import Int, Tensor, Values
from . import host, reduce, rows

MOST_VALUES = 1 << 24
"""A GPU reduces up to this many at once. Each tensor stays in memory until its last is ready."""


class Binning(NamedTuple):
    """Stands for `reduce.binned(values, buckets)`."""

    values: Values
    buckets: Int


Part = Any
"""A tensor, a `Binning`, or a Python value, which arrives as it is."""


_Key = Tuple[str, str, int, Hashable]
"""The way, the device, the buckets, and whatever else the members of a bundle share."""


class _Bundle(NamedTuple):
    """One packed tensor, with a row for each of its members."""

    way: str
    """Its rows are tensors ("plain"), tensors to bin on the "host", or binned ones: "binned"
    one by one, or all together in "rows"."""
    buckets: int
    places: list[tuple[int, int]]
    """Each member's index among the parts, and its row."""


class Parcel:
    """Holds no tensor, so that a callback may keep it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._constants = [None if _is_symbolic(part) else part for part in parts]
        self._bundles: list[_Bundle] = []

    def pack(self, parts: Sequence[Part]) -> list[Tensor]:
        bundles: dict[_Key, list[tuple[int, Tensor]]] = collections.defaultdict(list)
        load: collections.Counter[str] = collections.Counter()
        for index, part in enumerate(parts):
            if _is_symbolic(part):
                key, tensor = _sort(part, load)
                bundles[key].append((index, tensor))
        return [self._bundle(key, members) for key, members in bundles.items()]

    def unpack(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        values = list(self._constants)
        for array, (way, buckets, places) in zip(arrays, self._bundles):
            if way == "host":
                array = host.binned(array.reshape(len(array), array[0].size), buckets)
            for index, row in places:
                values[index] = array[row]
        return values

    def alarms(self, packed: Sequence[Tensor]) -> list[Tensor]:
        """For the tensors that `pack` gave under XLA: whether each tells of non-finite values."""
        return [
            tf.reduce_any(~tf.math.is_finite(tensor) if way == "plain" else tensor[:, -3:] > 0)
            for tensor, (way, _, _) in zip(packed, self._bundles)
            if tensor.dtype.is_floating
        ]

    def _bundle(self, key: _Key, members: list[tuple[int, Tensor]]) -> Tensor:
        way, device, buckets, _ = key
        tensors = list({id(tensor): tensor for _, tensor in members}.values())
        row_of = {id(tensor): row for row, tensor in enumerate(tensors)}
        places = [(index, row_of[id(tensor)]) for index, tensor in members]
        self._bundles.append(_Bundle(way, buckets, places))
        with tf.device(device) if device else contextlib.nullcontext():
            if way != "rows":
                return tf.stop_gradient(
                    tf.stack(tensors) if tensors[1:] else tf.expand_dims(tensors[0], 0)
                )
            tensors = [tf.stop_gradient(tensor) for tensor in tensors]
            if _tf.in_xla():
                return rows.binned(tensors, buckets)
            sizes = tuple(tensor.shape.num_elements() for tensor in tensors)
            return _tf.call(_together, buckets, sizes, *tensors, jit=True)[0]


def resolve(part: Part) -> Part:
    """With any reduction done now."""
    return reduce.binned(*part) if isinstance(part, Binning) else part


def _is_symbolic(part: Part) -> bool:
    return isinstance(part, Binning) or _tf.is_tensor(part)


def _sort(part: Part, load: collections.Counter[str]) -> tuple[_Key, Tensor]:
    """A key that tensors share if they can travel together, and the tensor for `part`."""
    way = "plain"
    if isinstance(part, Binning):
        way, (values, buckets) = "binned", part
        size, plan = values.shape.num_elements(), reduce.plan_for(values)
        device = "" if _tf.in_xla() else devices.device_of(values)
        if size is not None and isinstance(buckets, int):
            if plan.gpu and (plan.jit or _tf.in_xla()) and rows.fits(values, buckets):
                load[device] += size
                return ("rows", device, buckets, (load[device] - 1) // MOST_VALUES), values
            if plan.blocks == (0,) and not plan.gpu and not _tf.in_xla():
                return ("host", device, buckets, (values.dtype, *values.shape)), values
        part = reduce.binned(values, buckets)
        if isinstance(buckets, int):
            part.set_shape([2 + buckets + 3])
    shape = tuple(part.shape) if part.shape.is_fully_defined() else id(part)
    device = devices.HOST if part.dtype == tf.string else devices.device_of(part)
    return (way, "" if _tf.in_xla() else device, 0, (part.dtype, shape)), part


def _together(buckets: int, sizes: tuple[int, ...], *tensors: Values) -> list[Tensor]:
    return [rows.binned([tf.reshape(x, [size]) for x, size in zip(tensors, sizes)], buckets)]
