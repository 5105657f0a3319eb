"""Cuts tensors into the rows of one float32 matrix, so that one program can reduce them all."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from .._tf import tf
from .._tf.types import Tensor, Values


class Cut(NamedTuple):
    matrix: Tensor
    """NaNs fill the last row of each tensor."""
    owners: np.ndarray
    """For each row, the index of its tensor."""
    padding: np.ndarray
    """For each tensor, how many NaNs were added."""


def padded(size: int, width: int) -> int:
    return size + -size % width or width


def cut(tensors: Sequence[Values], width: int) -> Cut:
    """The tensors' sizes must be known."""
    sizes = np.array([tensor.shape.num_elements() for tensor in tensors], np.int64)
    rooms = np.array([padded(size, width) for size in sizes], np.int64)
    padding = rooms - sizes
    flat = tf.constant([-1])
    fills = {count: tf.fill([count], np.float32("nan")) for count in set(padding.tolist())}
    pieces = []
    for tensor, count in zip(tensors, padding.tolist()):
        vector = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, flat)
        pieces += [tf.cast(vector, tf.float32), *([fills[count]] if count else [])]
    matrix = tf.reshape(tf.stop_gradient(tf.concat(pieces, 0)), [-1, width])
    return Cut(matrix, np.repeat(np.arange(len(tensors)), rooms // width), padding)
