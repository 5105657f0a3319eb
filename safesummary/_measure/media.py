"""Images and audio: the shapes that their encoders survive, and the TF2 encodings."""

from __future__ import annotations

import functools
import operator
from typing import Callable, Sequence

from .._core.guard import Fault
from .._tf import tf
from .._tf.types import Bool, Int, Tensor
from .checks import Checks

_MAX_PNG_SIDE = 1_000_000
_MAX_WAV_CHANNELS = 32_767


def require_image(call: Checks, tensor: Tensor, channels: Sequence[int]) -> None:
    def fits(_: Int, height: Int, width: Int, depth: Int) -> Bool:
        known = functools.reduce(operator.or_, (_within(depth, n, n) for n in channels))
        return _within(height, 1, _MAX_PNG_SIDE) & _within(width, 1, _MAX_PNG_SIDE) & known

    depths = "/".join(map(str, channels))
    _require(call, tensor, 4, fits, f"images need the shape [k, height > 0, width > 0, {depths}]")


def require_audio(call: Checks, tensor: Tensor) -> None:
    def fits(_: Int, frames: Int, depth: Int) -> Bool:
        return (frames > 0) & _within(depth, 1, _MAX_WAV_CHANNELS)

    _require(call, tensor, 3, fits, "audio needs the shape [k, frames > 0, channels > 0]")


def with_channels(clips: Tensor) -> Tensor:
    """The v1 API takes mono clips without a channel axis."""
    if clips.shape.rank is not None:
        return tf.expand_dims(clips, 2) if clips.shape.rank == 2 else clips
    mono = tf.cast(tf.equal(tf.rank(clips), 2), tf.int32)
    return tf.reshape(clips, tf.concat([tf.shape(clips), tf.ones([mono], tf.int32)], 0))


def encode_images(images: Tensor, max_outputs: Int) -> Tensor:
    """Width, height, then one PNG an image."""
    images = _with_rank(images, 4)[:max_outputs]
    if images.dtype.is_bool:
        images = tf.cast(images, tf.float32)
    pixels = tf.image.convert_image_dtype(images, tf.uint8, saturate=True)
    size = tf.as_string(tf.gather(tf.shape(pixels), [2, 1]))
    return tf.concat([size, _each(tf.image.encode_png, pixels)], 0)


def encode_audio(clips: Tensor, sample_rate: Int, max_outputs: Int) -> Tensor:
    """One row a clip: its WAV and an empty label."""
    clips = tf.cast(_with_rank(clips, 3)[:max_outputs], tf.float32)
    wavs = _each(lambda clip: tf.audio.encode_wav(clip, sample_rate), clips)
    return tf.stack([wavs, tf.fill(tf.shape(wavs), "")], axis=1)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """The tensor with a known rank. From `ensure_shape`, Grappler would drop our check."""
    shape = tf.shape(tensor)
    return tf.reshape(tensor, [shape[axis] for axis in range(rank)])


def _each(encode: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    return tf.cond(
        tf.shape(batch)[0] > 0,
        lambda: tf.map_fn(encode, batch, fn_output_signature=tf.TensorSpec([], tf.string)),
        lambda: tf.constant([], tf.string),
    )


def _within(size: Int, least: int, most: int) -> Bool:
    return (size >= least) & (size <= most)


def _require(call: Checks, tensor: Tensor, rank: int, fits: Callable[..., Bool], rule: str) -> None:
    """Checks the sizes that are known now at once, and the others when the graph runs."""
    shape = tensor.shape
    error = tf.errors.InvalidArgumentError if call.graph_api or shape.rank == rank else ValueError
    fault = Fault("data", rule if shape.rank is None else f"{rule}, not {shape}", error=error)
    if shape.rank is None:
        call.require(tf.equal(tf.rank(tensor), rank), fault)
        known = [None] * rank
    else:
        call.require(shape.rank == rank, fault)
        known = shape.as_list()
    if None in known[1:]:
        sizes = tf.concat([tf.shape(tensor), [0] * rank], 0)
        call.require(fits(*(1 if size is None else size for size in known)), fault)
        known = [sizes[axis] for axis in range(rank)]
    call.require(fits(*known), fault)
