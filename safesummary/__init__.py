"""A drop-in for `tf.summary`: logging never crashes training, and never hides that it went wrong.

    import safesummary as summary       # stands in for tf.summary
    import safesummary.v1 as summary    # stands in for tf.compat.v1.summary
    safesummary.install()               # patches TensorFlow itself

Importing this patches nothing, and TensorFlow is not imported until it is needed.
"""

import os as _os
import sys as _sys
import typing as _typing

from . import _lazy, _options
from ._install import install as install
from ._install import uninstall as uninstall
from ._ledger import Diverged as Diverged
from ._ledger import status as status
from ._options import configure as configure

if _typing.TYPE_CHECKING:
    from ._api_v2 import *  # noqa: F403
    from ._stats import stats as stats

__version__ = "0.1.0"

_OWN = ("Diverged", "configure", "install", "status", "uninstall")
__getattr__, __dir__ = _lazy.stand_in(globals(), "v2", {"stats": "_stats"})

# A wrong SAFESUMMARY_* variable fails now, not hours later. Our command reports it in one line.
if _os.path.basename(getattr(_sys, "argv", [""])[0]) not in ("-m", "safesummary"):
    _options.current()
