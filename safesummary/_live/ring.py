"""Carries numbers out of XLA, which can neither write files nor call Python.

A compiled step appends frames to a ring of rows in a variable. Python reads them before the next
call, before any other record, and at every flush. All functions on a device share its ring, which
keeps their records in order. Each call is handed the ring of the device that it will run on.
"""

from __future__ import annotations

import time
import weakref
from typing import Callable, NamedTuple, Sequence

import numpy as np

from .. import _tf
from .._core import ledger
from .._core.guard import Fault, guard, report
from .._tf import calls, devices, summaries, tf
from .._tf.types import Bool, Op, Tensor

ROWS, WIDTH = 1 << 15, 32
_RESERVED = ROWS // 4
"""These last rows are for frames with non-finite values, so that an overflow hides no onset."""


class _Frame(NamedTuple):
    """The layout of one kind of frame. Its first word is its index in `_frames`."""

    fields: list[tuple[np.dtype, tuple[int, ...]]]
    rows: int
    receive: Callable[[float, list[np.ndarray]], None]


_frames: list[_Frame] = []
_rings: dict[tuple[str, int], _Ring] = {}


class _Ring:
    def __init__(self, device: str) -> None:
        self.state = summaries.private_variable(np.zeros(3, np.int64), device)
        """Rows ever written, rows not yet read, and records ever dropped."""
        self.rows = summaries.private_variable(np.zeros([ROWS, WIDTH], np.int64), device)
        self.read = self.dropped = 0
        self.called_at = self.quiet_since = 0.0
        self.leases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def lease(self) -> Tensor:
        """A copy of the state's handle, which is alive for as long as its call runs."""
        with tf.device(None), tf.device(self.state.device):
            handle = summaries.gen_array_ops.identity(self.state.handle)
        self.leases[id(handle)] = handle
        self.called_at = max(time.time(), self.called_at + 1e-6)
        return handle

    def drain(self) -> None:
        called_at, running = self.called_at, bool(self.leases)
        if called_at != self.quiet_since:
            self._read(called_at)
            self.quiet_since = self.quiet_since if running else called_at

    def _read(self, called_at: float) -> None:
        # Reading waits for the device, so it is done outside the lock, and may be done twice.
        with _tf.eagerly(), tf.device(None), tf.device(self.rows.device):
            first = self.read
            end, _, dropped = self.state.numpy().tolist()
            if end == first and dropped == self.dropped:
                return
            ring = summaries.read(self.rows.handle, tf.int64)
            rows = tf.gather(ring, np.arange(first, end) % ROWS).numpy()
            del ring  # or the next step would have to copy it
            with ledger.lock:
                rows, self.read = rows[self.read - first :], max(self.read, end)
                lost, self.dropped = dropped - self.dropped, max(self.dropped, dropped)
                _receive(rows, called_at)
            self.state.assign_sub([0, len(rows), 0], read_value=False)
        if lost > 0:
            detail = "one call logged more under XLA than can be kept until it returns"
            instead = "dropped its latest records, the finite ones first"
            report("xla", Fault("xla overflow", detail, instead, None, lost), "")


def drain(replica: int | None = None) -> None:
    """Delivers what compiled steps have logged.

    A running graph reads only its own `replica`: another may be waiting for it in a collective.
    """
    for (_, owner), ring in sorted(_rings.copy().items(), key=lambda item: item[1].called_at):
        if replica in (None, owner):
            ring.drain()


def forget() -> None:
    _rings.clear()


def handles() -> list[Tensor]:
    """The ring's two variables, as inputs of the function being traced."""
    return [_handle(name, "", 0) for name in ("state", "rows")]


def append(
    ring: Sequence[Tensor],
    tensors: Sequence[Tensor],
    records: Tensor,
    alarming: Bool,
    receive: Callable[[float, list[np.ndarray]], None],
) -> Op:
    """Keeps `tensors`, which hold so many `records`, for `receive`. With none it keeps nothing."""
    fields = [(np.dtype(x.dtype.as_numpy_dtype), tuple(x.shape)) for x in tensors]
    words = tf.concat([tf.constant([len(_frames)], tf.int64), *map(_words, tensors)], 0)
    count = -(-words.shape[0] // WIDTH)
    _frames.append(_Frame(fields, count, receive))
    frame = tf.reshape(tf.pad(words, [[0, count * WIDTH - words.shape[0]]]), [count, WIDTH])

    state = tf.reshape(summaries.read(ring[0], tf.int64), [3])
    fits = state[1] + count <= tf.where(alarming, np.int64(ROWS), np.int64(ROWS - _RESERVED))
    kept = tf.cast(fits & (records > 0), tf.int64)
    # A branch could make XLA copy the ring, so a frame that is not kept writes back what is there.
    places = (state[0] + tf.range(count, dtype=tf.int64)) % ROWS
    old = tf.gather(summaries.read(ring[1], tf.int64), places)
    scatter = tf.raw_ops.ResourceScatterNdUpdate(
        ref=ring[1], indices=places[:, None], updates=tf.where(kept > 0, frame, old)
    )
    change = tf.stack([kept * count, kept * count, (1 - kept) * records])
    with tf.control_dependencies([scatter]):
        return tf.raw_ops.AssignAddVariableOp(resource=ring[0], value=change)


def _handle(name: str, site: str, replica: int) -> Tensor:
    """`site` is what the scopes ask for around the call of the compiled function."""
    if tf.executing_eagerly():
        ring = _ring_for(site, replica)
        return ring.lease() if name == "state" else ring.rows.handle

    def supply() -> Tensor:
        if tf.executing_eagerly() or _tf.called_from_xla():
            return _handle(name, site, replica)
        return _handle(
            name, devices.merge(devices.scope_device(), site), replica or _tf.replica_id()
        )

    spec = tf.TensorSpec([3] if name == "state" else [ROWS, WIDTH], tf.int64)
    return calls.call_time_input(("ring", name, site, replica), supply, spec, is_variable=True)


def _ring_for(site: str, replica: int) -> _Ring:
    asked = devices.merge(devices.scope_device(), site)
    key = asked, replica or _tf.replica_id()
    if key not in _rings:
        device = tf.DeviceSpec.from_string(asked)
        # XLA takes every logical CPU for the first.
        kind, index = ("GPU", device.device_index or 0) if devices.is_gpu(asked) else ("CPU", 0)
        name = device.replace(device_type=kind, device_index=index).to_string()
        _rings.setdefault(key, _Ring(name))
    return _rings[key]


def _words(tensor: Tensor) -> Tensor:
    if tensor.dtype.is_floating:
        tensor = tf.bitcast(tensor, tf.as_dtype(f"int{8 * tensor.dtype.size}"))
    return tf.reshape(tf.cast(tensor, tf.int64), [-1])


def _receive(rows: np.ndarray, called_at: float) -> None:
    while len(rows):
        frame = _frames[rows[0, 0]]
        words, rows, arrays = rows[: frame.rows].ravel()[1:], rows[frame.rows :], []
        for dtype, shape in frame.fields:
            field, words = np.split(words, [int(np.prod(shape))])
            arrays.append(field.astype(f"i{dtype.itemsize}").view(dtype).reshape(shape))
        with guard("xla"):
            frame.receive(called_at, arrays)


ledger.collectors.append(drain)
