"""Options that are set after a step was traced, as in a notebook. A trace keeps its own."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Hashable

from ..._core import ledger, options, tags
from ..._tf import state_of
from ..._tf.training import graphs
from ..._tf.types import Graph
from ..guarding import is_wanted, warn_on_error

_by_model: weakref.WeakKeyDictionary[Any, dict[str, Hashable]] = weakref.WeakKeyDictionary()
"""For each of a model's functions, the options of its latest call."""


_PROTECTIONS = (
    ("watch", "is not watched"),
    ("bad_update", "cannot skip a bad update"),
    ("skip_spikes", "cannot skip a spike"),
)
"""Each goes further than the one before it."""


class _Trace:
    protections = 0
    """How many of them a graph was traced with, or is known to lack."""


def refresh(model: Any, name: str) -> None:
    """Has Keras make the model's function of this `name` again, if it may have other options."""
    with warn_on_error("may not see a model that has run before"):
        wanted = dataclasses.replace(options.current(), on_finding=None)  # which no trace keeps
        known = _by_model.setdefault(model, {})
        home = getattr(getattr(model, name, None), "__module__", None) or ""
        if known.get(name) != wanted and home.startswith(("keras.", "tf_keras.")):
            setattr(model, name, None)
        known[name] = wanted


def _wanted() -> int:
    settings = options.current()
    return 1 + (settings.bad_update != "apply") + settings.skip_spikes


def note_trace(graph: Graph) -> None:
    state_of(graph, _Trace).protections = _wanted()


def before_call(graph: Graph) -> None:
    """Says once if a function that trains is less protected than the options now ask."""
    trace = state_of(graph, _Trace)
    if trace.protections >= _wanted() or not is_wanted():
        return
    trace.protections = _wanted()
    with warn_on_error("cannot tell whether a function trains"):
        if _has_gradients(graph) and ledger.is_first_time("watch", "traced before", graph.name):
            option, lack = _PROTECTIONS[_wanted() - 1]
            ledger.say(
                f"the tf.function '{tags.printable(graph.name)}' was traced before `{option}` was "
                f"set, so it {lack}. Define it again."
            )


def _has_gradients(graph: Graph) -> bool:
    ops = (inner for op in graph.get_operations() for inner in graphs.all_ops(op))
    return any("gradient_tape/" in op.name for op in ops)
