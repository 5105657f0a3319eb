"""Random tensors for the property tests, with many values that sit on bucket edges."""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st
from support import INF, NAN

FLOATS = [np.float16, tf.bfloat16.as_numpy_dtype, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
SMALL_SHAPES = [(), (0,), (1,), (2,), (3, 0), (7,), (4, 5), (2, 3, 50), (2000,)]

_CONTENTS = {
    "normal": lambda random, n: random.randn(n) * 10.0 ** random.randint(-3, 4),
    "whole": lambda random, n: random.randint(-30, 61, n),
    "pixels": lambda random, n: random.randint(0, 256, n) / 255,
    "tenths": lambda random, n: random.randint(0, 31, n) / 10,
    "constant": lambda random, n: np.full(n, random.randint(-2, 3)),
    "wide": lambda random, n: random.randn(n) * 10.0 ** random.randint(-25, 25, n),
    "v1 limits": lambda random, n: 1e-12 * 1.1 ** random.randint(0, 770, n) * (-1) ** np.arange(n),
}


@st.composite
def arrays(draw, shapes=SMALL_SHAPES, dtypes=FLOATS * 3 + INTEGERS + [np.bool_]):
    shape, dtype = draw(st.sampled_from(shapes)), draw(st.sampled_from(dtypes))
    random = np.random.RandomState(draw(st.integers(0, 2**31)))
    values = _CONTENTS[draw(st.sampled_from(list(_CONTENTS)))](random, int(np.prod(shape)))
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        if dtype not in FLOATS:
            return np.clip(values, -1e18, 1e18).astype(np.int64).astype(dtype).reshape(shape)
        share = draw(st.sampled_from([0, 0, 0.01, 0.5, 1]))
        spoiled = random.rand(values.size) < share
        spoiled[:1] |= draw(st.booleans()) and share > 0
        spoiled[-1:] |= draw(st.booleans()) and share > 0
        values[spoiled] = random.choice([NAN, INF, -INF], spoiled.sum())
        return values.astype(dtype).reshape(shape)
