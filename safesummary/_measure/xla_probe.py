"""Whether XLA can compile for a device, found out without risking the process.

For a GPU, XLA needs two parts of the CUDA toolkit that other ops can do without. If `libdevice` is
missing, a compilation that needs it fails with an error. If `ptxas` is missing, TensorFlow 2.10,
2.15 and 2.18 abort the process. So there, nothing is compiled until `ptxas` has been found.
"""

from __future__ import annotations

import functools
import os
import re
import shutil

from .. import _tf
from .._core import versions
from .._tf import tf
from .._tf.types import Tensor

_NO_ABORT_SINCE = (2, 22)
"""The first version whose binary was seen to lack that abort. 2.19 to 2.21 were not examined."""

_SYSTEM_TOOLKIT = "/usr/local/cuda"


@functools.lru_cache(maxsize=None)
def compiles(gpu: bool) -> bool:
    if gpu and _would_abort():
        return False
    try:
        with tf.init_scope(), tf.device("gpu:0" if gpu else "cpu:0"):
            _tf.call(_probe, tf.ones([2]), jit=True)
    except tf.errors.OpError:
        return False
    return True


def _probe(values: Tensor) -> list[Tensor]:
    """Holds the math functions of our kernels. XLA takes a logarithm from `libdevice`."""
    return [tf.floor(tf.cast(tf.math.log(values), tf.float64))]


def _would_abort() -> bool:
    version = versions.parse(_tf.VERSION)
    return tf.test.is_built_with_cuda() and version < _NO_ABORT_SINCE and not _has_ptxas(version)


def _has_ptxas(version: tuple[int, ...]) -> bool:
    """Looks only where XLA is known to look, since to miss one costs no more than speed."""
    named = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    toolkits = [*named[-1:], _SYSTEM_TOOLKIT]
    if version >= (2, 15):  # `pip install tensorflow[and-cuda]` puts one beside TensorFlow
        toolkits.append(os.path.join(tf.sysconfig.get_lib(), os.pardir, "nvidia", "cuda_nvcc"))
    directories = [*os.get_exec_path(), *(os.path.join(toolkit, "bin") for toolkit in toolkits)]
    return shutil.which("ptxas", path=os.pathsep.join(directories)) is not None
