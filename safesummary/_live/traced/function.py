"""What a traced function logs, with the functions that it calls, and what each call waits for."""

from __future__ import annotations

import threading
import weakref
from typing import Callable

from ... import _tf
from ..._core.guard import Fault, report
from ..._tf import calls, control_flow, tf
from ..._tf.types import Graph
from .. import destination, flushing, ring, writer_thread
from ..layout import Destination

_kept_for_datasets: list[LoggingFunction] = []
"""A dataset can run its function long after Python has dropped both, and its end goes unseen."""


class Activity(threading.local):
    """By this an error of a `tf.function` is known to have come before any of it ran."""

    added = 0
    """How often we have added to any function. It is the class's, since replicas have threads."""
    called: Callable[[], Graph | None] | None = None
    """Weakly, the graph of the last function with a part of ours that this thread began to run."""


activity = Activity()


class LoggingFunction:
    """It lives as long as its graph or that of a caller, and holds no part of either.

    Attributes:
        kept_alive: what a call may need: its callbacks, its frame formats, and its callees.
        most_rows: how many rows of a ring one call can fill.
        is_prompt: whether `strict` or `stop_after` needs each call's records before the next.
        unbuilt: the tags that have been traced, but have no ops yet.
    """

    def __init__(self) -> None:
        self.kept_alive: set[object] = set()
        self.destinations: set[Destination] = set()
        self.most_rows = 0
        self.is_prompt = False
        self.unbuilt: dict[int, list[str]] = {}
        self.is_for_dataset = False
        self.graph: Callable[[], Graph | None] = lambda: None

    def add_rows(self, rows: int, in_loop: bool) -> None:
        self.most_rows = min(self.most_rows + rows, ring.CALL_ROWS)
        if rows and in_loop:
            self.most_rows = ring.CALL_ROWS

    def before_call(self) -> None:
        if not tf.executing_eagerly():
            self._join_caller()
            return
        activity.called = self.graph
        for tag in (tag for tags in self.unbuilt.values() for tag in tags):
            detail = "TensorFlow did not tell us when the trace of its function ended"
            report(tag, Fault("trace", detail, error=None), "")
        if self.is_prompt:
            writer_thread.catch_up()
            default = destination.default_sink()
            for sink in filter(None, (each.resolve(default) for each in self.destinations)):
                flushing.raise_pending(sink)

    def _join_caller(self) -> None:
        if calls.function_graph() is not None:
            caller = current()
            caller.kept_alive.add(self)
            caller.destinations |= {*self.destinations, destination.current()}
            caller.unbuilt.update(self.unbuilt)
            caller.is_prompt |= self.is_prompt
            caller.add_rows(self.most_rows, control_flow.in_loop() or self.is_for_dataset)


def current() -> LoggingFunction:
    """That of the `tf.function` being traced."""
    *_, graph = calls.enclosing_graphs()
    function = _tf.state_of(graph, LoggingFunction)
    Activity.added += 1
    if function.graph() is None:
        calls.before_each_call(graph, function.before_call)
        function.graph = weakref.ref(graph)
        function.is_for_dataset = control_flow.is_dataset_function(graph)
        if function.is_for_dataset and not control_flow.is_dataset_loop(graph):
            _kept_for_datasets.append(function)
    return function
