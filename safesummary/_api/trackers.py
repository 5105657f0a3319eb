"""Lets experiment trackers hear TF2 summaries, although ours do not take stock's way to the disk.

A tracker wraps a function somewhere on that way. If anything there is wrapped, each call is first
logged by us, and then *repeated* through stock's own functions, with the masked values and with a
writer that keeps nothing. So each wrapper is called by the code that always calls it.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from typing import Any, Callable, Iterator, TypeVar, cast

from .. import _tf
from .._core import tags
from .._core.guard import Fault, guard, is_switched_off
from .._live import destination, traced, writer_thread
from .._live.relay import Relay
from .._live.sink import Listener, Sink
from .._measure import coerce
from .._measure.checks import Checks
from .._tf import calls, op_order, summaries, tf, v1, wrappers
from .._tf.types import Proto, Tensor, TensorLike

F = TypeVar("F", bound=Callable[..., Any])


class _ThisThread(threading.local):
    listener: Listener | None = None
    """Wants the events of the eager call that is being logged."""


this_thread = _ThisThread()


def warn_on_error() -> guard:
    outcome = "the code that has wrapped it may miss summaries, but the event file has them"
    return guard("tf.summary", "tracker", outcome)


def heard_by_trackers(safe: F) -> F:
    """Makes a function of the TF2 API repeat its calls, if anything on stock's way is wrapped.

    The drop-in repeats them from `tf.summary` on. A patch calls `in_place_of` with the function
    that it has replaced, because the wrappers around that one have already been called.
    """
    name = safe.__name__
    signature = inspect.signature(safe)
    on_the_way = {name, "scalar", "write", *wrappers.WRITE_OPS}

    def in_place_of(stock: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        if on_the_way.isdisjoint(wrappers.wrapped()) or is_switched_off():
            return safe(*args, **kwargs)
        call = _Call(name, stock or wrappers.public(name), signature, args, kwargs)
        if tf.executing_eagerly() and name != "graph":
            return _log_eagerly(safe, call)
        result = safe(*args, **kwargs)
        _repeat_without_values(call)
        return result

    @functools.wraps(safe)
    def face(*args: Any, **kwargs: Any) -> Any:
        return in_place_of(None, *args, **kwargs)

    vars(face)["in_place_of"] = in_place_of
    return cast(F, face)


def announce(sink: Sink, logdir: TensorLike, **settings: TensorLike) -> None:
    """Tells of a new writer. Stock's op makes no file here, because its handle already has one."""
    if wrappers.CREATE_OP in wrappers.wrapped():
        with warn_on_error(), tf.device("cpu:0"):
            tensors = {name: tf.convert_to_tensor(value) for name, value in settings.items()}
            summaries.gen_summary_ops.create_summary_file_writer(
                _bin_for(sink).handle, logdir=tf.convert_to_tensor(logdir), **tensors
            )


def companions(events: list[bytes]) -> Iterator[tuple[Proto, float]]:
    """The events of the `nonfinite/` scalars among `events`, each with its number."""
    for event in map(v1.Event.FromString, events):
        if _is_companion(event):
            yield event, float(tf.make_ndarray(event.summary.value[0].tensor))


class _Call:
    """A call as the program made it, and the function through which it is repeated."""

    def __init__(
        self,
        name: str,
        stock: Callable[..., Any] | None,
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.name = name
        self.args = args
        self.kwargs = kwargs
        self.arguments = signature.bind(*args, **kwargs).arguments
        self._stock = stock
        self._positions = list(signature.parameters)[: len(args)]

    def repeat(self, **changes: object) -> None:
        """A wrapper may depend on which arguments come by keyword, so that stays as it was."""
        arguments = {**self.arguments, **changes}
        args = [arguments.pop(name) for name in self._positions]
        if self._stock is not None:  # without TensorBoard, tf.summary may lack the function
            self._stock(*args, **arguments)


class _Bin:
    """A stock writer whose events are thrown away. A tracker knows a writer by its `handle`."""

    def __init__(self) -> None:
        self._relay = Relay()
        self.handle = self._relay.writer.handle
        weakref.finalize(self, self._relay.dispose).atexit = False

    def lease(self) -> Tensor:
        """Empties the bin, and gives a copy of its handle. The handle works while a copy lives."""
        if not tf.executing_eagerly():
            return calls.call_time_input(self, self.lease, tf.TensorSpec([], tf.resource))
        self._relay.take()
        return self._relay.handle_copy()


_bins: weakref.WeakKeyDictionary[Sink, _Bin] = weakref.WeakKeyDictionary()


def _bin_for(sink: Sink) -> _Bin:
    if sink not in _bins:
        with tf.init_scope():
            _bins.setdefault(sink, _Bin())
    return _bins[sink]


def _log_eagerly(safe: Callable[..., Tensor], call: _Call) -> Tensor:
    sink = destination.default_sink()
    is_recorded = sink is not None and summaries.recording()
    with tf.summary.record_if(is_recorded):  # the program's condition must be called only once
        if sink is None or not is_recorded or _tf.replica_id():
            result = safe(*call.args, **call.kwargs)
            _repeat_without_values(call)
            return result
        # A tracker knows a stock writer by its real handle, so there the repeat does the writing.
        listener = this_thread.listener = Listener(takes=sink.is_stock)
        try:
            return safe(*call.args, **call.kwargs)
        finally:
            this_thread.listener = None
            _repeat_events(call, sink, listener)


def _repeat_events(call: _Call, sink: Sink, listener: Listener) -> None:
    writer = summaries.default_writer()
    leases = []
    if not listener.takes:
        leases.append(_bin_for(sink).lease())
        writer = summaries.BareWriter(lambda: _bin_for(sink).handle)
    events = list(map(v1.Event.FromString, listener.events))
    is_masked = sum(map(_is_companion, events)) > 1
    for serialized, event in zip(listener.events, events):
        was_repeated = False
        with warn_on_error(), wrappers.as_stock(), _tf.without_op_callbacks(), summaries.with_writer(
            writer
        ):
            was_repeated = _repeat_event(call, event, is_masked)
        if listener.takes and not was_repeated:
            writer_thread.hand_over(functools.partial(sink.put, serialized), [sink])


def _repeat_event(call: _Call, event: Proto, is_masked: bool) -> bool:
    """Returns whether it went through stock. The run's roll-up and its onset do not."""
    values = event.summary.value
    if values and values[0].tag in (tags.OVERVIEW, tags.ONSET):
        return False
    if not _is_companion(event):
        call.repeat(**_changes(call, event, is_masked))
        return True
    scalar = wrappers.public("scalar")
    if scalar is not None:
        with summaries.without_name_scope():
            scalar(values[0].tag, float(tf.make_ndarray(values[0].tensor)), step=event.step)
    return scalar is not None


class _Mending(Checks):
    """Notes whether an argument had to be mended. The call itself has already said so."""

    is_needed = False

    def report(self, fault: Fault) -> None:
        self.is_needed = True


def _changes(call: _Call, event: Proto, is_masked: bool) -> dict[str, object]:
    """What we logged in the place of those arguments that stock would refuse or spoil."""
    changes: dict[str, object] = {}
    step = _Mending("")
    coerce.step(step, call.arguments.get("step"))
    if step.is_needed:
        changes["step"] = event.step
    if callable(call.arguments.get("tensor")):
        changes["tensor"] = tf.constant(tf.make_ndarray(event.summary.value[0].tensor))
    data = _Mending("")
    if call.name == "scalar":
        values = coerce.scalar(data, coerce.scalar_shaped(data, call.arguments["data"]))
    elif call.name == "histogram":
        values = coerce.numeric(data, call.arguments["data"])
        if is_masked:
            values = tf.boolean_mask(values[None], tf.math.is_finite(values[None]))
            data.is_needed = True
    return {**changes, "data": values} if data.is_needed else changes


def _repeat_without_values(call: _Call) -> None:
    """For a call that is traced or not recorded, of which stock's wrappers learn no values."""
    with warn_on_error(), wrappers.as_stock(), _tf.without_op_callbacks():
        if _reaches_a_wrapped_op():
            _trace_aside(call)
        else:
            with summaries.with_writer(None):
                call.repeat()


def _reaches_a_wrapped_op() -> bool:
    """False for a writer inside the graph too, for which we have ourselves called that op."""
    writer = summaries.default_writer()
    if tf.executing_eagerly() or writer is None or summaries.is_exportable(writer):
        return False
    return not wrappers.WRITE_OPS.isdisjoint(wrappers.wrapped()) and traced.works()


def _trace_aside(call: _Call) -> None:
    """Stock's ops go into a function of their own, which runs only if a wrapper added to them."""
    sink = destination.default_sink()
    assert sink is not None
    scope = tf.get_current_name_scope()

    def repeat() -> None:
        writer = summaries.BareWriter(_bin_for(sink).lease)
        with summaries.with_writer(writer), tf.name_scope(scope and scope + "/"):
            call.repeat()

    function = tf.function(repeat, autograph=False).get_concrete_function()
    if not _tf.in_xla() and op_order.holds(function.graph, ("PyFunc", "EagerPyFunc", "PrintV2")):
        function()


def _is_companion(event: Proto) -> bool:
    values = event.summary.value
    return len(values) == 1 and values[0].tag.startswith(tags.PREFIX)
