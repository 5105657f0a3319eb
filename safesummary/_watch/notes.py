"""What a graph does not record: the loss, the layer around an op, and whose gradient an op is.

The functions that take `stock` wrap TensorFlow and Keras, and only take notes.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .._core.guard import guard
from .._tf import attached, graphs, tf, v1
from .._tf.types import Graph, Op, Tensor

_LOSSES_KEPT = 16


class _Span(NamedTuple):
    """The ops that were made during one call. An inner span ends, and so is listed, first."""

    start: int
    stop: int
    subject: Any


class _Forward(NamedTuple):
    """What a tape remembers of an op: the tensors that its gradient needs."""

    type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]


def quietly(instead: str) -> guard:
    """Watching is work that stock does not do, so its failures only warn."""
    return guard("watch", instead, instead, lenient=True)


def call_layer(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    with _span("layer", layer.name):
        return stock(layer, *args, **kwargs)


def tape_gradient(stock: Callable[..., Any], tape: Any, target: Any, *args: Any, **kw: Any) -> Any:
    with _span("backward", True):
        return _note_loss(target, stock(tape, target, *args, **kw))


def graph_gradients(stock: Callable[..., Any], ys: Any, *args: Any, **kwargs: Any) -> Any:
    with _span("backward", True):
        return _note_loss(ys, stock(ys, *args, **kwargs))


def op_gradient(stock: Callable[..., Any], kind: str, *args: Any) -> Any:
    if tf.executing_eagerly():  # once for every op of an eager step, so it must be quick
        return stock(kind, *args)
    with _span("forward", _Forward(kind, inputs=args[2] or (), outputs=args[3] or ())):
        return stock(kind, *args)


def unpack_batch(stock: Callable[..., Any], data: Any) -> Any:
    parts = stock(data)
    if not tf.executing_eagerly():
        with quietly("left the inputs unnamed"):
            names = attached(v1.get_default_graph(), "input_names")
            for name, part in zip(("x", "y", "sample_weight"), parts):
                names.extend(_named(name, part))
    return parts


def input_names(graph: Graph) -> dict[str, str]:
    """From the name of a tensor to what `fit` calls it."""
    return dict(attached(graph, "input_names"))


def loss_behind(tensors: Sequence[Tensor]) -> Tensor | None:
    """The last loss that has one of `tensors` among its gradients."""
    wanted = set(map(id, tensors))
    for loss, gradients in reversed(attached(v1.get_default_graph(), "losses")):
        if any(id(gradient()) in wanted for gradient in gradients):
            return loss
    return None


def layer_of(op: Op) -> str | None:
    return _innermost("layer", op)


def is_backward(op: Op) -> bool:
    return bool(_innermost("backward", op))


def forward_of(op: Op) -> Op | None:
    """The op whose gradient `op` is a part of, if there is exactly one that it can be."""
    noted = _innermost("forward", op)
    if noted is None:
        called = (t.op for t in op.inputs if graphs.has_body(t.op) and not is_backward(t.op))
        return graphs.differentiated_by_v1(op) or next(
            called if graphs.has_body(op) else iter(()), None
        )
    outputs = [tensor for tensor in noted.outputs if hasattr(tensor, "op")]
    if outputs:
        return outputs[0].op
    readers = [set(tensor.consumers()) for tensor in noted.inputs if hasattr(tensor, "op")]
    shared = set.intersection(*readers) if readers else set()
    found = [each for each in shared if each.type == noted.type and not is_backward(each)]
    return found[0] if len(found) == 1 else None


@contextlib.contextmanager
def _span(kind: str, subject: object) -> Iterator[None]:
    if tf.executing_eagerly():
        yield
        return
    graph = v1.get_default_graph()
    start = graphs.size(graph)
    yield
    attached(graph, kind).append(_Span(start, graphs.size(graph), subject))


def _innermost(kind: str, op: Op) -> Any:
    index = op.graph.get_operations().index(op)
    spans = attached(op.graph, kind)
    return next((span.subject for span in spans if span.start <= index < span.stop), None)


def _note_loss(target: Any, gradients: Any) -> Any:
    with quietly("left the loss unchecked"):
        loss, *others = tf.nest.flatten(target)
        if not others and isinstance(loss, tf.Tensor) and loss.dtype.is_floating:
            dense = (getattr(each, "values", each) for each in tf.nest.flatten(gradients))
            losses = attached(v1.get_default_graph(), "losses")
            losses.append((loss, [weakref.ref(each) for each in dense if each is not None]))
            del losses[:-_LOSSES_KEPT]
    return gradients


def _named(name: str, part: Any) -> Iterator[tuple[str, str]]:
    if isinstance(part, (dict, list, tuple)):
        for key, item in part.items() if isinstance(part, dict) else enumerate(part):
            yield from _named(f"{name}[{key!r}]", item)
    elif isinstance(part, tf.Tensor) and hasattr(part, "op"):
        yield part.name, name
