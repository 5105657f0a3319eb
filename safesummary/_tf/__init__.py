"""TensorFlow. Its private API and all differences between its versions stay in this package."""

from __future__ import annotations

try:
    import tensorflow
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "safesummary: TensorFlow is not installed; run `pip install tensorflow tensorboard`",
        name="tensorflow",
    ) from None

from . import calls, executors, summaries
from .calls import on_every_call
from .context import (
    building_for_export,
    called_from_xla,
    compiled,
    eagerly,
    in_function,
    in_session_graph,
    in_xla,
    is_gradient,
    on_tpu,
    replica_id,
    state_of,
    without_autograph,
    without_op_callbacks,
)
from .frames import user_line
from .functions import all_of, call, cond, constant, is_tensor, loop, only_if

compat = tensorflow.compat
tf = compat.v2
v1 = compat.v1
VERSION: str = tensorflow.__version__
IS_V1 = VERSION.startswith("1.")
IS_OLD = tuple(map(int, VERSION.split(".")[:2])) < (2, 10)
"""Here only the graph API is ours, with no XLA and no file system in memory."""

# Nothing of ours can do without these, not even say what went wrong. If TensorFlow has moved one,
# this import fails, and the whole package stands aside with one message.
calls.function_graph()
user_line()
executors.is_asynchronous()
if not IS_OLD:
    summaries.state()

__all__ = [
    "IS_OLD",
    "IS_V1",
    "VERSION",
    "all_of",
    "building_for_export",
    "call",
    "called_from_xla",
    "compat",
    "compiled",
    "cond",
    "constant",
    "eagerly",
    "in_function",
    "in_session_graph",
    "in_xla",
    "is_gradient",
    "is_tensor",
    "loop",
    "on_every_call",
    "on_tpu",
    "only_if",
    "replica_id",
    "state_of",
    "tf",
    "user_line",
    "v1",
    "without_autograph",
    "without_op_callbacks",
]
