"""A drop-in for `tf.compat.v1.summary`, for graphs and Sessions."""

import typing as _typing

from ._api import lazy as _lazy

if _typing.TYPE_CHECKING:
    from ._api.v1 import *  # noqa: F403

__getattr__, __dir__ = _lazy.stand_in(globals(), "v1", {})
