"""Lets experiment trackers hear TF2 summaries, although ours do not take stock's way to the disk.

A tracker wraps a function somewhere on that way. If anything there is wrapped, each call is first
logged by us, and then *repeated* through stock's own functions, with the masked values. So each
wrapper is called by the code that always calls it. The repeat ends in the sink's relay, which drops
what we have already written, and passes on whatever else a wrapper has logged.
"""

from __future__ import annotations

import collections
import functools
import inspect
import threading
from typing import Any, Callable, Sequence, TypeVar, cast

from .. import _tf
from .._core import tags
from .._core.guard import Fault, guard, is_switched_off
from .._live import destination, traced, worker
from .._live.relay import RelayingSink
from .._live.sink import Listener
from .._live.writer import handle_of
from .._measure import coerce
from .._measure.checks import Checks
from .._tf import op_order, summaries, tf, v1, wrappers
from .._tf.types import Tensor, TensorLike

F = TypeVar("F", bound=Callable[..., Any])

_STOCKS_EFFECTS = ("Assert", "ReadVariableOp")
"""The stateful ops that stock's summaries have, besides the one that writes."""


class _ThisThread(threading.local):
    listener: Listener | None = None
    """It wants the events of the eager call that is being logged."""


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
    own_way = {name, "write", *wrappers.WRITE_OPS}

    def in_place_of(stock: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        wrapped = wrappers.wrapped()
        if not wrapped or is_switched_off():
            return safe(*args, **kwargs)
        is_heard = not own_way.isdisjoint(wrapped)
        call = _Call(name, signature.bind(*args, **kwargs), len(args), is_patched=bool(stock))
        call.stock = (stock or wrappers.public(name)) if is_heard else None
        if tf.executing_eagerly() and (is_heard or "scalar" in wrapped):
            return _log_eagerly(safe, call)
        return _trace(safe, call) if is_heard else safe(*args, **kwargs)

    @functools.wraps(safe)
    def face(*args: Any, **kwargs: Any) -> Any:
        return in_place_of(None, *args, **kwargs)

    vars(face)["in_place_of"] = in_place_of
    return cast(F, face)


def announce(sink: RelayingSink, logdir: TensorLike, **settings: TensorLike) -> None:
    """Tells of a new writer. Stock's op makes no file here, because its handle already has one."""
    if wrappers.CREATE_OP in wrappers.wrapped():
        with warn_on_error(), tf.device("cpu:0"):
            tensors = {name: tf.convert_to_tensor(value) for name, value in settings.items()}
            summaries.gen_summary_ops.create_summary_file_writer(
                sink.relay.handle(), logdir=tf.convert_to_tensor(logdir), **tensors
            )


def nonfinite_scalars(events: Sequence[bytes]) -> list[tuple[str, float, int]]:
    """The tag, the number and the step of each `nonfinite/` scalar among our own `events`."""
    found = []
    for event in map(v1.Event.FromString, events):
        (value,) = event.summary.value
        if value.tag.startswith(tags.PREFIX):
            found.append((value.tag, float(tf.make_ndarray(value.tensor)), event.step))
    return found


class _Call:
    """A call as the program made it.

    Attributes:
        stock: the function through which it is repeated, or None if nothing there is wrapped.
        is_patched: whether it came through a patch, and so perhaps from inside a wrapper.
    """

    def __init__(
        self, name: str, bound: inspect.BoundArguments, positional: int, is_patched: bool
    ) -> None:
        self.name = name
        self.arguments = dict(bound.arguments)
        self.is_patched = is_patched
        self.stock: Callable[..., Any] | None = None
        self._by_position = list(self.arguments)[:positional]

    def make(self, function: Callable[..., Tensor], **changes: object) -> Tensor:
        """A wrapper may depend on which arguments come by keyword, so that stays as it was."""
        arguments = {**self.arguments, **changes}
        args = [arguments.pop(name) for name in self._by_position]
        return function(*args, **arguments)

    def repeat(self, writer: object, **changes: object) -> None:
        if self.stock is not None:
            with warn_on_error():
                _through_stock(writer, functools.partial(self.make, self.stock, **changes))

    def evaluate_callable(self, recorded: TensorLike) -> None:
        """`write` may be given a callable of the program's, which must run only once."""
        compute = self.arguments.get("tensor")
        if callable(compute):
            (value,) = _tf.only_if(recorded, lambda: [tf.convert_to_tensor(compute())])
            self.arguments["tensor"] = value


def _through_stock(writer: object, action: Callable[[], object]) -> None:
    with wrappers.as_stock(), _tf.without_op_callbacks(), summaries.with_writer(writer):
        action()


def _writer_for(sink: RelayingSink) -> summaries.BareWriter:
    return summaries.BareWriter(functools.partial(handle_of, sink))


def _log_eagerly(safe: Callable[..., Tensor], call: _Call) -> Tensor:
    sink = cast("RelayingSink | None", destination.default_sink())
    is_recorded = sink is not None and summaries.recording()
    with tf.summary.record_if(is_recorded):  # the program's condition must be called only once
        if sink is None or not is_recorded or _tf.replica_id() or call.name == "graph":
            result = call.make(safe)
            call.repeat(writer=None)
            return result
        call.evaluate_callable(True)
        listener = Listener()
        this_thread.listener = listener
        try:
            return call.make(safe)
        finally:
            this_thread.listener = None
            with warn_on_error():
                _repeat_records(call, sink, listener)


def _repeat_records(call: _Call, sink: RelayingSink, listener: Listener) -> None:
    scalars = nonfinite_scalars(listener.companions)
    for event in map(v1.Event.FromString, listener.own):
        with sink.ignoring([value.tag for value in event.summary.value]):
            call.repeat(_writer_for(sink), **_changes(call, is_masked=len(scalars) > 1))
    scalar = wrappers.public("scalar")  # without TensorBoard there may be none
    if scalars and scalar:
        repeat = functools.partial(_repeat_scalars, scalar, sink, scalars)
        if call.is_patched and wrappers.wrapped() & {"scalar", "write"}:
            _from_outside.run(repeat)
        else:
            repeat()


def _repeat_scalars(
    scalar: Callable[..., object], sink: RelayingSink, scalars: Sequence[tuple[str, float, int]]
) -> None:
    with sink.ignoring([tag for tag, _, _ in scalars]), summaries.without_name_scope():
        for tag, number, step in scalars:
            with warn_on_error():
                _through_stock(_writer_for(sink), functools.partial(scalar, tag, number, step=step))


class _FromOutside:
    """Calls a wrapper that may be running further up the caller's stack, from a thread of its own.

    Stock never enters a wrapper twice, so that may hold a lock. The caller waits for its turn only
    until such a wait has once been in vain.
    """

    def __init__(self) -> None:
        self._jobs: collections.deque[Callable[[], None]] = collections.deque(maxlen=10_000)
        self._thread = worker.Worker(self._work)
        self._is_worth_waiting = True

    def run(self, job: Callable[[], None]) -> None:
        if worker.exiting:  # there are no threads any more
            return
        self._jobs.append(job)
        if self._is_worth_waiting:
            self._is_worth_waiting = self._thread.wait(timeout=1.0)
        else:
            self._thread.wake()

    def _work(self) -> None:
        while self._jobs:
            with warn_on_error():
                self._jobs.popleft()()


_from_outside = _FromOutside()


class _Mending(Checks):
    """Notes whether an argument has to be mended. The call itself has already said so."""

    is_needed = False

    def report(self, fault: Fault) -> None:
        self.is_needed = True


def _changes(call: _Call, is_masked: bool = False) -> dict[str, object]:
    """What we have logged in the place of those arguments that stock would refuse or spoil."""
    changes = {}
    mending = _Mending("")
    step = coerce.step(mending, call.arguments.get("step"))
    if mending.is_needed:
        changes["step"] = step
    mending = _Mending("")
    if call.name == "scalar":
        data = coerce.scalar(mending, coerce.scalar_shaped(mending, call.arguments["data"]))
    elif call.name == "histogram":
        data = coerce.numeric(mending, call.arguments["data"])
        if is_masked:
            with _tf.without_op_callbacks():
                changes["data"] = tf.boolean_mask(data[None], tf.math.is_finite(data[None]))
    if mending.is_needed:
        changes.setdefault("data", data)
    return changes


def _trace(safe: Callable[..., Tensor], call: _Call) -> Tensor:
    """Stock calls its wrappers while it traces, with tensors that have no values yet."""
    writer = summaries.default_writer()
    is_live = writer is not None and not summaries.is_exportable(writer) and traced.works()
    # For a writer inside the graph, we ourselves call stock's op, and so its wrappers.
    recorded = summaries.recording() if is_live else False
    if recorded is False or _tf.replica_id():
        result = call.make(safe)
        call.repeat(writer=None)
        return result
    with tf.summary.record_if(recorded):  # the program's condition must be called only once
        call.evaluate_callable(recorded)
        result = call.make(safe)
        with warn_on_error():
            _trace_aside(call, cast(RelayingSink, destination.default_sink()))
    return result


def _trace_aside(call: _Call, sink: RelayingSink) -> None:
    """Stock's ops go into a function of their own, which runs only if a wrapper added to them."""
    scope = tf.get_current_name_scope()

    def repeat() -> None:
        try:
            changes = _changes(call)
        except Fault:  # the summary was skipped, and has said why
            return
        with tf.name_scope(scope and scope + "/"):
            call.repeat(_writer_for(sink), **changes)

    function = tf.function(repeat, autograph=False).get_concrete_function()
    effects = [x for x in op_order.stateful_types(function.graph) if x not in _STOCKS_EFFECTS]
    tag = call.arguments.get("tag")
    if call.name in wrappers.KINDS:
        tag = summaries.full_tag(str(call.arguments["name"]))
    if len(effects) > 1 and isinstance(tag, str) and not _tf.in_xla():
        sink.relay.ignored[tag] += 1
        function()
