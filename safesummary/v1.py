"""A drop-in for `tf.compat.v1.summary`, for graphs and Sessions."""

import typing as _typing

from ._api import lazy as _lazy

if _typing.TYPE_CHECKING:
    from tensorflow.compat.v1 import Event as Event
    from tensorflow.compat.v1 import SessionLog as SessionLog
    from tensorflow.compat.v1 import Summary as Summary
    from tensorflow.compat.v1.summary import SummaryDescription as SummaryDescription
    from tensorflow.compat.v1.summary import TaggedRunMetadata as TaggedRunMetadata
    from tensorflow.compat.v1.summary import all_v2_summary_ops as all_v2_summary_ops
    from tensorflow.compat.v1.summary import get_summary_description as get_summary_description
    from tensorflow.compat.v1.summary import initialize as initialize
    from tensorflow.compat.v1.summary import tensor_summary as tensor_summary

    from ._api.v1 import FileWriter as FileWriter
    from ._api.v1 import FileWriterCache as FileWriterCache
    from ._api.v1 import audio as audio
    from ._api.v1 import histogram as histogram
    from ._api.v1 import image as image
    from ._api.v1 import merge as merge
    from ._api.v1 import merge_all as merge_all
    from ._api.v1 import scalar as scalar
    from ._api.v1 import text as text

if not _typing.TYPE_CHECKING:  # or a checker would accept any misspelt name
    __getattr__, __dir__ = _lazy.stand_in(globals(), "v1", {})
