"""A drop-in for `tf.summary.experimental`."""

import typing as _typing

from ._api import lazy as _lazy

if _typing.TYPE_CHECKING:
    from tensorflow.python.ops.summary_ops_v2 import get_step as get_step
    from tensorflow.python.ops.summary_ops_v2 import summary_scope as summary_scope

    from ._api.v2 import set_step as set_step
    from ._api.v2 import write_raw_pb as write_raw_pb

if not _typing.TYPE_CHECKING:  # or a checker would accept any misspelt name
    __getattr__, __dir__ = _lazy.stand_in(globals(), "v2", {}, within="experimental")
