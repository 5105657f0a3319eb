"""A drop-in for `tf.summary`: logging never crashes training, and never hides that it went wrong.

    import safesummary as summary       # stands in for tf.summary
    import safesummary.v1 as summary    # stands in for tf.compat.v1.summary
    safesummary.install()               # patches TensorFlow itself

Importing this patches nothing, and TensorFlow is not imported until it is needed.
"""

import os as _os
import sys as _sys
import typing as _typing

from ._api import lazy as _lazy
from ._core import options as _options
from ._core.findings import Finding as Finding
from ._core.ledger import Diverged as Diverged
from ._core.ledger import NonFinite as NonFinite
from ._core.ledger import Status as Status
from ._core.ledger import reset as reset
from ._core.ledger import status as status
from ._core.options import configure as configure

if _typing.TYPE_CHECKING:  # for editors and checkers: at run time these are found on first use
    from tensorflow.python.ops.summary_ops_v2 import SummaryWriter as SummaryWriter
    from tensorflow.python.ops.summary_ops_v2 import create_noop_writer as create_noop_writer
    from tensorflow.python.ops.summary_ops_v2 import record_if as record_if
    from tensorflow.python.ops.summary_ops_v2 import (
        should_record_summaries as should_record_summaries,
    )
    from tensorflow.python.ops.summary_ops_v2 import trace_off as trace_off

    from . import experimental as experimental
    from . import v1 as v1
    from ._api.tracing import graph as graph
    from ._api.tracing import trace_export as trace_export
    from ._api.tracing import trace_on as trace_on
    from ._api.v2 import audio as audio
    from ._api.v2 import create_file_writer as create_file_writer
    from ._api.v2 import flush as flush
    from ._api.v2 import histogram as histogram
    from ._api.v2 import image as image
    from ._api.v2 import scalar as scalar
    from ._api.v2 import text as text
    from ._api.v2 import write as write
    from ._measure.stats import Stats as Stats
    from ._measure.stats import stats as stats
    from ._patches.install import Installation as Installation
    from ._patches.install import install as install
    from ._patches.install import uninstall as uninstall
    from ._report import Growth as Growth
    from ._report import Onset as Onset
    from ._report import Problem as Problem
    from ._report import Report as Report
    from ._report import RunReport as RunReport
    from ._report import TagReport as TagReport
    from ._report import report as report

__version__ = "0.5.0"

if not _typing.TYPE_CHECKING:  # or a checker would accept any misspelt name
    __getattr__, __dir__ = _lazy.stand_in(
        globals(),
        "v2",
        {
            **dict.fromkeys(("Installation", "install", "uninstall"), "_patches.install"),
            **dict.fromkeys(("Stats", "stats"), "_measure.stats"),
            **dict.fromkeys(
                ("report", "Report", "RunReport", "TagReport", "Growth", "Onset", "Problem"),
                "_report",
            ),
        },
    )

# A wrong SAFESUMMARY_* variable fails now, not hours later. Our command reports it in one line.
if _os.path.basename(getattr(_sys, "argv", [""])[0]) not in ("-m", "safesummary"):
    _options.current()
