"""The tensors' contents. Needs only NumPy."""

import numpy as np

CONTENTS = ("clean", "1% non-finite", "all NaN", "one bucket")


def make(size, content="clean"):
    values = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
    if content == "1% non-finite":
        values[0::300] = np.nan
        values[100::300] = np.inf
        values[200::300] = -np.inf
    elif content == "all NaN":
        values[:] = np.nan
    elif content == "one bucket":
        values = np.abs(values)
        values[0] = 1000
    return values
