"""A step with no update: one batch of Keras' validation, `evaluate` or `predict`.

It changes no weight, and nothing is skipped. So a traced step sends nothing to Python: it only
counts its batches, and sets the first bad one aside. That is looked at when Keras' call ends.
Threads may call one model at once, so each running call has a *slot* in those counts.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ... import _tf
from ..._core import ledger, options
from ..._core.findings import Finding
from ..._core.records import Told
from ..._tf import calls, devices, private_variables, tf, v1, xla
from ..._tf.training import graphs, single_ops, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from .. import explaining, watcher
from ..decide import outside_training
from ..decide.outside_training import Occasion
from ..output import logs
from ..replay import diagnose, origins, plan
from ..replay.diagnose import Diagnose, Suspect
from ..replay.recording import Recording
from ..stores import Stores
from ..types import LOSS, PREDICTION, STATE, Diagnosis
from . import graph_writes, placement
from .evidence import StoredEvidence

_SLOTS = 64
"""Any further calls that run at the same time share the last."""


class _BadBatch(NamedTuple):
    number: int
    diagnose: Diagnose


class _TracedCheck:
    """The ops at the end of one trace of the step. Weights that it only reads need no copy."""

    def __init__(
        self, suspects: Sequence[Suspect], counter: Variable, slot: Tensor, home: str
    ) -> None:
        """`slot` is 1 at the place of the running call, and 0 elsewhere."""
        graph = v1.get_default_graph()
        self._suspects = suspects
        self._home = home
        self._plan = plan.make(graph, [tensor for _, tensor in suspects], ())
        unwritten = (h for h in variables.handles_in(graph) if not variables.writers(h))
        self._steady = {id(handle): handle for handle in map(graphs.outermost, unwritten)}
        kept = [source for source in self._plan.sources if source.identity not in self._steady]
        self._evidence = StoredEvidence(kept, Stores(), home)
        self._bad_number = private_variables.create(np.zeros(_SLOTS), counter.device)
        is_bad = _is_bad(suspects)
        with placement.on_host():
            number = counter.assign_add(slot).read_value() * slot
            alarm = is_bad & tf.reduce_all(tf.equal(self._bad_number.read_value(), 0))
            self._evidence.keep_if(alarm)
            self._bad_number.assign_add(number * tf.cast(alarm, tf.float64), read_value=False)

    def take_bad_batch(self, slot: int) -> _BadBatch | None:
        number = int(_value(self._bad_number)[slot])
        if not number:
            return None
        given = self._evidence.read()
        self._bad_number.assign(np.zeros(_SLOTS), read_value=False)
        return _BadBatch(number, functools.partial(self._diagnose, given))

    def _diagnose(self, given: dict[str, np.ndarray]) -> Diagnosis:
        for source in self._plan.sources:
            if source.identity in self._steady:
                value = variables.read(self._steady[source.identity])
                given[source.key] = np.asarray(value.numpy())
        return diagnose.of_graph(self._plan, self._suspects, given, self._home)


class _Checks(list):
    """Those in one graph, which keeps them alive."""


class _RunningCall(threading.local):
    slot = _SLOTS - 1
    eager_batches = 0
    eager_bad: _BadBatch | None = None


@functools.lru_cache(maxsize=None)
def _one_hot(slot: int, device: str) -> Tensor:
    with _tf.eagerly(), tf.device(None), tf.device(device):
        return tf.identity(np.eye(_SLOTS)[slot])


class Inference:
    """Watches either the evaluations or the predictions of one model."""

    def __init__(self, is_prediction: bool) -> None:
        self._is_prediction = is_prediction
        self._counters: dict[str, Variable] = {}
        """By device: how many traced batches each slot has had in all."""
        self._counted = [0] * _SLOTS
        self._free = list(reversed(range(_SLOTS - 1)))
        self._call = _RunningCall()
        self._checks: weakref.WeakSet[_TracedCheck] = weakref.WeakSet()
        self._told: dict[str, int] = {}
        """For each `where` that has had its finding, the ledger's generation then."""

    @contextlib.contextmanager
    def in_a_slot(self) -> Iterator[None]:
        outer = self._call.slot
        with ledger.lock:
            self._call.slot = self._free.pop() if self._free else _SLOTS - 1
        try:
            yield
        finally:
            self._free += {self._call.slot} - {_SLOTS - 1}
            self._call.slot = outer

    def after_traced_step(self, results: Sequence[Any], batches: Sequence[Any]) -> None:
        """`results` and `batches` have an entry for each replica."""
        graph = v1.get_default_graph()
        suspects = [found for found in self._suspects(results) if graphs.is_in(graph, found.tensor)]
        if not suspects:
            return
        origins.note_given_batches(batches)
        home = next((variable.device for variable in graph_writes.used_by(graph)), "")
        device = home if _tf.in_xla() else devices.HOST
        if device not in self._counters:
            self._counters[device] = private_variables.create(np.zeros(_SLOTS), device)
        call = self._call
        spec = tf.TensorSpec([_SLOTS], tf.float64)
        slot = calls.call_time_input((id(self), device), lambda: _one_hot(call.slot, device), spec)
        made = _TracedCheck(suspects, self._counters[device], slot, home)
        _tf.state_of(graph, _Checks).append(made)
        self._checks.add(made)

    @contextlib.contextmanager
    def recording(self, recording: Recording) -> Iterator[None]:
        """Around an eager step."""
        self._call.eager_batches += 1
        single_ops.listen(recording)
        try:
            yield
        finally:
            single_ops.stop_listening(recording)

    def after_eager_step(self, results: Sequence[Any], batch: Any, recording: Recording) -> None:
        suspects = self._suspects(results)
        if self._call.eager_bad or not (suspects and _is_bad(suspects)):
            return
        if len(results) > 1:
            recording.problem = "its replicas ran eagerly"
        # The loss that Keras returns is a running mean, and so is read from a variable.
        state = [] if self._is_prediction else [Suspect(STATE, None)]
        origins.note_fit_batch(batch, origins.parts_of_batch(batch))
        replay = diagnose.of_tape(recording, [*state, *suspects], [])
        origins.running.batch = ()
        self._call.eager_bad = _BadBatch(self._call.eager_batches, replay)

    def end_call(self, occasion: Occasion, model: Any) -> None:
        """Explains the first bad batch since the previous call ended. This waits for the device."""
        slot = self._call.slot
        start = self._counted[slot]
        self._counted[slot] = sum(int(_value(each)[slot]) for each in list(self._counters.values()))
        traced = filter(None, [made.take_bad_batch(slot) for made in list(self._checks)])
        found = [bad._replace(number=max(bad.number - start, 1)) for bad in traced]
        found += [self._call.eager_bad] if self._call.eager_bad else []
        self._call.eager_batches = 0
        self._call.eager_bad = None
        if found and self._told.get(occasion.where) != ledger.generation():
            first = min(found, key=lambda bad: bad.number)
            self._explain(occasion._replace(batch=first.number), first.diagnose, model)

    def _explain(self, occasion: Occasion, replay: Diagnose, model: Any) -> None:
        earlier = ledger.status().findings  # which waits for the readings of the last updates
        spoiled = watcher.spoiled_weights()
        if any(key in spoiled for held in model.weights for key in variables.identities(held)):
            return  # training has done that, and has a finding of its own
        self._told[occasion.where] = ledger.generation()
        diagnosis = explaining.run_replay(replay)
        trainer = watcher.among(list(vars(model).values()))
        occasion = occasion._replace(updates=trainer.latest_number() if trainer else 0)
        finding = outside_training.finding(occasion, diagnosis)
        is_model_at_fault = finding.origin in ("weights", "forward")
        if is_model_at_fault and any(_is_repeated(finding, other) for other in earlier):
            return
        sink = logs.validation_sink()
        finding = logs.announce(sink, Told(finding), options.current(), diagnosis.sources)
        # `fit` has closed its writers, but the report should know.
        closed = trainer.latest_run() if trainer and sink is None else ""
        if closed and tf.io.gfile.isdir(closed):
            logs.add_to_closed_run(closed, Told(finding))

    def _suspects(self, results: Sequence[Any]) -> list[Suspect]:
        if not self._is_prediction:  # a metric may well be 0 / 0
            logs_of_each = (result for result in results if isinstance(result, dict))
            results = [own[name] for own in logs_of_each for name in _losses(own)]
        leaves = tf.nest.flatten(results, expand_composites=True)
        floats = (x for x in leaves if isinstance(x, tf.Tensor) and x.dtype.is_floating)
        return [Suspect(PREDICTION if self._is_prediction else LOSS, x) for x in floats]


def _losses(logs: Mapping[str, Any]) -> list[str]:
    """A `test_step` of the user's own may have other names for them, such as `d_loss`."""
    return ["loss"] if "loss" in logs else [name for name in logs if "loss" in str(name)]


def _is_repeated(finding: Finding, earlier: Finding) -> bool:
    """Whether an earlier finding outside training was about the same variable or op."""

    def cause(found: Finding) -> tuple[object, ...]:  # a stock layer's line is that of the call
        return found.origin, found.culprit, found.layer or (found.file, found.line)

    return earlier.where != "training" and cause(finding) == cause(earlier)


def _is_bad(suspects: Sequence[Suspect]) -> Tensor:
    """A -Inf among predictions can be meant. A sum of squares is NaN only if one of them is."""
    if suspects[0].kind == LOSS:
        flags = [~tf.reduce_all(tf.math.is_finite(tensor)) for _, tensor in suspects]
    else:
        flags = [tf.math.is_nan(tf.nn.l2_loss(xla.cast(x, tf.float32))) for _, x in suspects]
    return functools.reduce(tf.logical_or, flags)


def _value(variable: Variable) -> np.ndarray:
    return private_variables.read(variable.handle, tf.float64).numpy()
