"""Makes the summary ops of an imported `GraphDef` safe."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from .._api import v1 as api_v1
from .._core.guard import guard
from .._portable import protos
from .._tf import tf, v1

_BUILDERS: dict[str, Callable[..., Any]] = {
    "HistogramSummary": api_v1.histogram_op,
    "ScalarSummary": api_v1.scalar_op,
    "WriteHistogramSummary": api_v1.write_histogram_op,
    "WriteScalarSummary": api_v1.write_scalar_op,
}


def import_graph_def(stock: Callable[..., Any], graph_def: Any, *args: Any, **kwargs: Any) -> Any:
    with guard("import_graph_def", "import", "left its summaries unprotected"):
        if isinstance(graph_def, v1.GraphDef) and any(_unsafe_nodes(graph_def)):
            graph_def = _rewrite(graph_def)
    return stock(graph_def, *args, **kwargs)


def _unsafe_nodes(graph_def: Any) -> Iterator[tuple[Any, Any]]:
    """Each stock summary op, with the function that holds it if there is one."""
    bodies = [(graph_def.node, None), *((f.node_def, f) for f in graph_def.library.function)]
    for nodes, function in bodies:
        by_name = None
        for node in nodes:
            if node.op in _BUILDERS and protos.OWN_OP not in node.name:
                by_name = by_name or {candidate.name: candidate for candidate in nodes}
                tag = by_name.get(node.input[0].split(":")[0])
                # A ScalarSummary may take a list of tags. It cannot fail on NaN, and stays.
                if node.op != "ScalarSummary" or (
                    tag and tag.op == "Const" and not tag.attr["value"].tensor.tensor_shape.dim
                ):
                    yield node, function


def _rewrite(original: Any) -> Any:
    """A copy in which each summary op has become a call, with the same name and inputs."""
    graph_def = v1.GraphDef()
    graph_def.CopyFrom(original)
    with tf.Graph().as_default() as scratch:
        for node, function in list(_unsafe_nodes(graph_def)):
            dtype = tf.as_dtype(node.attr["T"].type) if "T" in node.attr else tf.float32
            inputs: list[Any] = [(tf.string, []), (dtype, None)]
            if node.op.startswith("Write"):
                inputs = [(tf.resource, []), (tf.int64, []), *inputs]
            standins = [v1.placeholder(*spec) for spec in inputs]
            built = _BUILDERS[node.op](*standins)
            call = getattr(built, "op", built).node_def
            sources = {standin.op.name: source for standin, source in zip(standins, node.input)}
            node.input[: len(inputs)] = [sources[name] for name in call.input]
            node.op = call.op
            node.attr.pop("T", None)
            node.attr.pop("_output_shapes", None)
            for key, value in call.attr.items():
                node.attr[key].CopyFrom(value)
            if function is not None:
                _rename_output(function, node.name)
    known = {function.signature.name for function in graph_def.library.function}
    needed = scratch.as_graph_def().library.function
    graph_def.library.function.extend(f for f in needed if f.signature.name not in known)
    return graph_def


def _rename_output(function: Any, name: str) -> None:
    """Inside a function, a tensor is known by the name of the op's output argument."""
    old = f"{name}:summary:0"
    new = f"{name}:output:0"
    function.signature.is_stateful = True
    for node in function.node_def:
        node.input[:] = [new if source == old else source for source in node.input]
    for result, source in list(function.ret.items()):
        if source == old:
            function.ret[result] = new
