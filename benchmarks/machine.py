"""The hardware and versions that the figures belong to."""

import os
import pathlib
import platform
import re

import numpy as np
import tensorflow as tf

import safesummary


def measure(logdir, quick):
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    config = tf.config.experimental
    gpus = config.list_physical_devices("GPU")
    details = getattr(config, "get_device_details", lambda gpu: {})
    yield {
        "devices": ["cpu", "gpu"] if gpus else ["cpu"],
        "cpu": f"{model.group(1) if model else platform.processor()}, {os.cpu_count()} cores",
        "gpu": details(gpus[0]).get("device_name", gpus[0].name) if gpus else "none",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "numpy": np.__version__,
        "safesummary": safesummary.__version__,
    }
