"""`trace_on`, `trace_export` and `graph`: stock's own, with their errors said and not raised."""

from __future__ import annotations

import inspect
from typing import Callable

from .._core.guard import guard, stands_in_for
from .._tf import summaries, tf
from .._tf.types import Bool, Graph, Int, Proto
from .trackers import heard_by_trackers


def _stock(name: str) -> Callable[..., Bool]:
    return summaries.stock(getattr(summaries.summary_ops_v2, name))


@stands_in_for("v2.summary.trace_on")
def trace_on(
    graph: bool = True, profiler: bool = False, profiler_outdir: str | None = None
) -> None:
    """Starts a trace, for `trace_export` to write.

    Args:
        graph: whether to record the graphs of the functions that run.
        profiler: whether to run the profiler.
        profiler_outdir: where the profile goes. Before TensorFlow 2.16, `trace_export` takes this.
    """
    with guard("trace_on", "trace"):
        outdir = [] if profiler_outdir is None else [profiler_outdir]
        _stock("trace_on")(graph, profiler, *outdir)


@stands_in_for("v2.summary.trace_export")
def trace_export(name: str, step: Int | None = None, profiler_outdir: str | None = None) -> None:
    """Stops the trace, and writes it to the default writer.

    Args:
        name: its tag.
        step: its step, or None for the default step.
        profiler_outdir: where the profile goes, before TensorFlow 2.16.
    """
    with guard(name, "trace"):
        _stock("trace_export")(name, step, profiler_outdir)
        return
    # A trace that is left on gathers the graph of every later call.
    with guard(name, "trace", "the trace may still be on"):
        _stock("trace_off")()


@heard_by_trackers
@stands_in_for("v2.summary.graph")
def graph(graph_data: Graph | Proto) -> Bool:
    """Writes a graph to the default writer, and returns whether it did.

    Args:
        graph_data: a `tf.Graph` or a `GraphDef`.
    """
    with guard("graph", "trace"):
        return _stock("graph")(graph_data)
    return tf.constant(False)


if hasattr(summaries.summary_ops_v2, "trace_on"):  # its arguments differ between versions
    vars(trace_on)["__signature__"] = inspect.signature(summaries.summary_ops_v2.trace_on)
