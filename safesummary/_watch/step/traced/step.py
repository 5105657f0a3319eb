"""A traced step as a whole: a `tf.function`, a branch or a loop's body, and all that it writes.

An update undoes its own writes. The rest of the step's state goes back here, at the step's end. A
function that has gone on to a new tape after an update is taken to hold one more step.
"""

from __future__ import annotations

import collections
import functools
from typing import Hashable, Iterable, NamedTuple, Sequence

from .... import _tf
from ...._core import options
from ...._live.sink import Sink
from ...._live.traced import ordering
from ...._tf import calls, op_order, tf
from ...._tf.training import graphs, variables
from ...._tf.training.variables import Handle
from ...._tf.types import Graph, Op, Tensor
from ...replay import origins
from ...types import Description, Reading
from ...watcher import Watcher
from .. import graph_writes, inspection, norms, placement, state
from ..differentiations import Differentiations
from ..graph_writes import Write
from ..pending_gradients import Pending
from ..progress import Clock
from ..tally import Counts, TracedTally
from ..update import Update
from . import undo
from .checks import TracedCheck


class Applied(NamedTuple):
    """An update that has been built. Its optimizer's ops are at the `positions` in the graph."""

    watcher: Watcher
    description: Description
    check: TracedCheck
    positions: range


class _Verdict(NamedTuple):
    """What is decided at the end of a step.

    Attributes:
        inner: the counts of the steps that it has run.
        undone: the updates that go back if the late state is bad, although they were finite.
    """

    is_skipped: Tensor
    inner: list[Counts]
    is_late_bad: Tensor | None = None
    undone: Sequence[Applied] = ()


class TracedStep:
    """What is known of one graph's step. The graph keeps it alive, and with it its variables.

    Attributes:
        is_compiled: whether the step is built under XLA, which may have ended before it does.
        unfinished: how many updates are being built. Replicas take turns at that.
        tallies: the counts of this step, or those of the steps in it if it only calls them.
        inspections: its own, and those of the steps in it.
        trained: the identities of the weights that it or a step in it updates.
        returns_to: where the gradients wait that it returns, if its state shares their fate.
    """

    def __init__(self) -> None:
        self.is_compiled = False
        self.unfinished = 0
        self.tallies: list[TracedTally] = []
        self.inspections = [inspection.Inspection()]
        self.trained: set[int] = set()
        self.returns_to: list[Pending] = []
        self._gauges: set[int] = set()
        self._tally: TracedTally | None = None
        self._checks: list[TracedCheck] = []
        self._nested: list[TracedStep] = []
        self._latest: dict[Hashable, Applied] = {}
        """The latest update of each optimizer and replica."""
        self._begin_at(0)

    def _begin_at(self, start: int) -> None:
        self._start = start
        self._updates: list[Applied] = []
        self._unapplied: list[TracedCheck] = []
        self._judged: set[int] = set()
        """The `id`s of the handles that a check has taken as its state."""
        self.has_state = False

    @staticmethod
    def of(graph: Graph) -> TracedStep:
        return _tf.state_of(graph, TracedStep)

    @staticmethod
    def is_in(graph: Graph) -> bool:
        step = TracedStep.of(graph)
        return bool(step._checks or step._nested)

    def has_updated(self, owner: Watcher | None = None) -> bool:
        """Whether it has an update of this replica by `owner`, or any update."""
        return (id(owner), _tf.replica_id()) in self._latest if owner else bool(self._latest)

    def with_state(self, update: Update) -> Update:
        """Adds what the step has written so far, and no other check has taken."""
        graph = update.graph
        writes = self._unjudged(graph, self.writes(graph))
        if writes:
            # Gradients from a nested tape are not known as such, and may overflow by design.
            may_overflow = update.scale is not None and not Differentiations.of(graph)
            fed = set() if may_overflow else state.fed_by_the_batch(graph)
            needed = graph_writes.needed_for(self._training(graph, update), writes)
            writes = [w for w in needed if w.is_among(fed) or w.is_statistic_of_a_layer()]
        self._judged.update(id(write.handle) for write in writes)
        earlier = [applied.check.judgement.bad for applied in self._updates]
        excuse = _any(earlier) if earlier and writes else None
        return update._replace(state=graph_writes.as_state(writes), is_state_excused=excuse)

    def accumulators(self, graph: Graph) -> list[Write]:
        """The variables in which the step keeps what it has made from its gradients."""
        made_from_gradients = Differentiations.of(graph).users()
        writes = (write for write in self.writes(graph) if write.is_among(made_from_gradients))
        floats = (write for write in writes if state.can_spoil_a_step(write.variable))
        shapes = [source.shape for call in Differentiations.of(graph) for source in call.sources]
        return [write for write in floats if write.variable.shape in map(tf.TensorShape, shapes)]

    def _training(self, graph: Graph, *more: Update) -> list[Op]:
        """The ops that give the step's losses, gradients and learning rates."""
        updates = [*(made.update for made in self._checks), *more]
        updates += [call.as_update() for call in Differentiations.of(graph) if call.is_of_weights()]
        found = (suspect for update in updates for suspect in update._replace(state=()).checked())
        return [tensor.op for _, tensor in found if graphs.is_in(graph, tensor)]

    def add_update(self, applied: Applied) -> None:
        self.trained.update(*applied.description.identities)
        self._add(applied.check)
        self._updates.append(applied)
        self._latest[id(applied.watcher), applied.description.replica] = applied

    def add_unapplied(self, gradients: TracedCheck) -> None:
        self._add(gradients)
        self._unapplied.append(gradients)

    def add_nested(self, inner: TracedStep) -> None:
        self.is_compiled = _tf.in_xla()
        if inner not in self._nested:
            self._nested.append(inner)
            self.trained |= inner.trained
            self._gauges |= inner._gauges
            self.inspections += inner.inspections

    def _add(self, made: TracedCheck) -> None:
        self.is_compiled = _tf.in_xla()
        self._checks.append(made)

    def before_tape(self, graph: Graph) -> None:
        if self._updates and not self.unfinished and _tf.replica_id() == 0:
            if options.current().bad_update != "apply":
                self._put_back(graph)
            self._begin_at(graphs.size(graph))

    def end(self, graph: Graph) -> None:
        """Builds the last ops of a step that can be skipped."""
        own_checks = list(filter(inspection.raises_on_nan, graph.get_operations()))
        writes = self.writes(graph)
        if self._checks:
            self._gauges |= graph_writes.gauges(self._training(graph), writes)
        used = [each for each in graph_writes.used_by(graph) if id(each) not in self._gauges]
        names = origins.variable_names(used, ())
        for each in self.inspections:
            each.add(used, names)
            each.has_own_check |= bool(own_checks)
        inner_tallies = [tally for inner in self._nested for tally in inner.tallies]
        if not (self._checks or writes):
            self.tallies = inner_tallies
            return
        first = graphs.size(graph)
        is_skipped, inner, *_ = self._put_back(graph)
        self.tallies = [self._own_tally()]
        with placement.on_host():
            self.tallies[0].add(is_skipped, _any([is_skipped, *(c.last > 0 for c in inner)]))
        if own_checks:
            ours = graph.get_operations()[first:]
            calls.when_traced(graph, functools.partial(_delay, graph, own_checks, ours))

    def _own_tally(self) -> TracedTally:
        if self._tally is None:
            inner = (tally.variable.device for step in self._nested for tally in step.tallies)
            homes = [*(made.home for made in self._checks), *inner]
            self._tally = TracedTally(homes[0] if _tf.in_xla() else "cpu:0")
        return self._tally

    def _put_back(self, graph: Graph) -> _Verdict:
        writes = self.writes(graph)
        self.has_state = bool(writes)
        for each in self.inspections:
            each.put_back.update(id(write.variable.handle) for write in writes)
        verdict = self._with_late_state(self._verdict(graph), self._late(graph, writes))
        drawn = [(w.handle, w.writers[0]) for w in writes if state.is_generator(w.variable)]
        if drawn:
            with placement.on_host():
                is_early = self._own_tally().counts().last < state.MOST_REDRAWS
                draws_again = verdict.is_skipped & is_early
            undo.put_back(draws_again, drawn)
        self._undo(graph, [w for w in writes if not state.is_generator(w.variable)], verdict)
        return verdict

    def _verdict(self, graph: Graph) -> _Verdict:
        """The step is skipped with any of its updates, or with every run of a step inside it."""
        with placement.on_host():
            tallies = (tally for inner in self._nested for tally in inner.tallies)
            inner = list(filter(None, [tally.since(graph, self._start) for tally in tallies]))
            checks = [*(applied.check for applied in self._latest.values()), *self._unapplied]
            reasons = [made.judgement.skip for made in checks]
            reasons += [(counts.skips > 0) & (counts.skips >= counts.runs) for counts in inner]
            return _Verdict(_any(reasons), inner)

    def _with_late_state(self, verdict: _Verdict, late: Sequence[Write]) -> _Verdict:
        undone: list[Applied] = []
        if late and self._latest:
            undone = self._undone_by_late_state()
            is_bad = self._check_late(late, verdict.is_skipped, keeps_update=not undone)
        elif late and verdict.inner:  # with no update of its own, it only follows a nested skip
            squares = norms.half_squares([], graph_writes.as_state(late))
            with placement.on_host():
                has_skips = _any(counts.skips > 0 for counts in verdict.inner)
                is_bad = has_skips & ~tf.math.is_finite(tf.reduce_sum(squares))
        else:
            return verdict
        return _Verdict(_any([verdict.is_skipped, is_bad]), verdict.inner, is_bad, undone)

    def _undo(self, graph: Graph, writes: list[Write], verdict: _Verdict) -> None:
        """A variable that an optimizer writes shares the fate of that update, and of no other."""
        is_skipped, _, is_late_bad, undone = verdict
        own = {id(write.handle): write.writers[0] for write in writes}
        by_update: dict[int | None, list[tuple[Handle, Op]]] = collections.defaultdict(list)
        for handle in variables.handles_in(graph) if own or undone else ():
            writers = [own[id(handle)]] if id(handle) in own else []
            index, first = self._first_update_of(handle)
            if index is not None and self._updates[index] in undone:
                writers.append(first)
            if writers:
                by_update[index].append((handle, min(writers, key=graphs.index_of)))
        for index, written in by_update.items():
            condition = is_skipped if index is None else self._updates[index].check.judgement.skip
            if index is not None and self._updates[index] in undone:
                with placement.on_host():
                    condition |= is_late_bad
            undo.put_back(condition, written)

    def _first_update_of(self, handle: Handle) -> tuple[int | None, Op | None]:
        """The index of the first update that writes a variable, and the op with which it does."""
        for op in variables.writers_since(handle, self._start):
            for index, applied in enumerate(self._updates):
                if graphs.index_of(op) in applied.positions:
                    return index, op
        return None, None

    def writes(self, graph: Graph) -> list[Write]:
        writes = graph_writes.since(graph, self._start, TracedStep.is_in)
        if self._updates and not Differentiations.of(graph):
            writes = [write for write in writes if not self._is_accumulator(write)]
        if writes and self._unapplied and options.current().bad_update == "stop":
            # Bad gradients that are accumulated must reach their update, which stops the run.
            made_from_them = Differentiations.of(graph).users()
            writes = [write for write in writes if not write.is_among(made_from_them)]
        return writes

    def _is_accumulator(self, write: Write) -> bool:
        """Whether an update reads its gradients from it. The step may then set it to 0."""
        update = self._updates[0]
        if graphs.index_of(write.writers[0]) < update.positions.start:
            return False
        behind = op_order.upstream(gradient.op for gradient in update.check.update.gradients)
        is_computed = any(map(graphs.has_body, behind))  # as by a function with a tape in it
        return not (is_computed or behind.isdisjoint(write.handle.consumers()))

    def _unjudged(self, graph: Graph, writes: Iterable[Write]) -> list[Write]:
        """What is made from gradients is left to their own check, which knows of loss scaling."""
        found = [w for w in writes if id(w.handle) not in self._judged]
        found = [write for write in found if state.can_spoil_a_step(write.variable)]
        made_from_gradients = Differentiations.of(graph).users() if found else set()
        return [write for write in found if not write.is_among(made_from_gradients)]

    def _late(self, graph: Graph, writes: Sequence[Write]) -> list[Write]:
        """The state that the batch could spoil unseen by the step's checks."""
        found = self._unjudged(graph, writes)
        if self._latest:
            found = graph_writes.needed_for(self._training(graph), found)
        losses = [made.update.loss for made in self._checks if made.update.loss is not None]
        fed = state.fed_by_the_batch(graph, short_of=losses) if found else set()
        return [write for write in found if write.is_among(fed)]

    def _undone_by_late_state(self) -> list[Applied]:
        """Those of the last optimizer, unless a replica outside this graph would keep them."""
        last = [
            applied for applied in self._updates if applied.watcher is self._updates[-1].watcher
        ]
        replicas = {applied.description.replica for applied in last}
        return last if last and len(replicas) == last[0].description.replicas else []

    def _check_late(self, late: Sequence[Write], excuse: Tensor, keeps_update: bool) -> Tensor:
        owner, described, last, _ = [*self._latest.values(), *self._updates][-1]
        update = Update([], [], [], state=graph_writes.as_state(late), is_state_excused=excuse)
        description = described.of_late_state([each.name for each in update.state], keeps_update)
        mode = description.options.bad_update
        made = TracedCheck(update, owner.late_stores, last.home, mode, alone=True)
        clock = Clock()
        look = self.inspections[0].look

        def receive(sink: Sink | None, reading: Reading) -> None:
            position = clock.read()
            if reading.bad:
                replay = functools.partial(made.diagnose, reading)
                owner.receive(sink, description, reading, position, replay, look)

        self._checks.append(made)
        made.send_record(receive)
        return made.judgement.skip


def _any(flags: Iterable[Tensor]) -> Tensor:
    with placement.on_host():
        return functools.reduce(tf.logical_or, flags, tf.constant(False))


def _delay(graph: Graph, own_checks: list[Op], ours: list[Op]) -> None:
    """An op that raises ends the step at once. So it waits until that is undone and reported."""
    last = [*(op for op in ours if graphs.is_stateful(op)), *ordering.last_ops(graph)]
    needed = op_order.upstream(last, control=True)
    for op in own_checks:
        if op not in needed:
            op_order.run_after(op, last)
