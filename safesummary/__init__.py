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
from ._core.ledger import Diverged as Diverged
from ._core.ledger import status as status
from ._core.options import configure as configure
from ._patches.install import install as install
from ._patches.install import uninstall as uninstall

if _typing.TYPE_CHECKING:
    from ._api.v2 import *  # noqa: F403
    from ._measure.stats import stats as stats

__version__ = "0.1.0"

_OWN = ("Diverged", "configure", "install", "status", "uninstall")
__getattr__, __dir__ = _lazy.stand_in(globals(), "v2", {"stats": "_measure.stats"})

# A wrong SAFESUMMARY_* variable fails now, not hours later. Our command reports it in one line.
if _os.path.basename(getattr(_sys, "argv", [""])[0]) not in ("-m", "safesummary"):
    _options.current()
