"""What else runs beside a Session: eager ops, and threads that add to its graph."""

from __future__ import annotations

from typing import ContextManager

from tensorflow.compat import v1
from tensorflow.python.eager import context


def unchanging(graph: v1.Graph) -> ContextManager[None]:
    """Keeps other threads from adding ops, which a walk through the graph would meet half made."""
    return graph._session_run_lock()


def start_eager_runtime_like(session: v1.Session) -> None:
    """Starts the eager runtime with the Session's `ConfigProto`, unless it is running already.

    With its own defaults it would claim every GPU, and TensorFlow refuses that beside a Session
    that has a `visible_device_list`, as under Horovod. It has no argument for a whole config, so
    its class answers with the Session's while it starts.
    """
    runtime = context.context()
    if runtime._context_handle is not None or session._config is None:
        return
    stock_class = type(runtime)
    runtime.__class__ = type("Context", (stock_class,), {"config": session._config})
    try:
        runtime.ensure_initialized()
    finally:
        runtime.__class__ = stock_class
