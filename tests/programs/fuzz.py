"""Calls every summary with arbitrary arguments under a memory cap. Run by `test_fuzz.py`."""

import resource
import sys

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import IS_V1, Log, v1

import safesummary
import safesummary.v1


class Fed:
    """An array that the call gets as a tensor of unknown shape."""

    def __init__(self, array):
        self.array = array

    def __repr__(self):
        return f"Fed({self.array!r})"


ARRAYS = arrays.arrays(
    st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "c8", "?"]),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
)
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers()
ATOMS |= st.text(max_size=4) | st.binary(max_size=4) | st.sampled_from([object(), len, {}, {1}])
ANYTHING = st.one_of(
    st.recursive(ATOMS | ARRAYS, st.lists, max_leaves=4), ARRAYS.map(Fed), ARRAYS.map(Fed)
)
ODD_NUMBERS = st.integers().map(np.array).map(Fed) | ANYTHING
NUMBERS = st.booleans().flatmap(lambda fits: st.integers(1, 9) if fits else ODD_NUMBERS)
FITTING = st.sampled_from([(), (1, 2, 2), (1, 2, 2, 3)]).flatmap(lambda s: arrays.arrays("f4", s))
DATA = st.booleans().flatmap(lambda fits: FITTING | FITTING.map(Fed) if fits else ANYTHING)
NAMES = st.just("name") | st.text(max_size=6) | ATOMS
KINDS = st.sampled_from(["histogram", "histogram", "scalar", "image", "audio", "text"])


def call(api, kind, name, data, step, number):
    arguments = {} if api is safesummary.v1 else {"step": step}
    if kind in ("image", "audio") or (kind == "histogram" and arguments):
        key = {"histogram": "buckets", "image": "max_outputs", "audio": "sample_rate"}[kind]
        arguments[key] = number
    return getattr(api, kind)(name, data, **arguments)


fetched = []
"""The values that Sessions have given."""


def check(mode, kind, name, *arguments):
    arguments = [
        x.array if isinstance(x, Fed) and x.array.dtype == object else x for x in arguments
    ]
    fed = [x.array for x in arguments if isinstance(x, Fed)]

    def body(*tensors):
        rest = iter(tensors)
        values = (next(rest) if isinstance(x, Fed) else x for x in arguments)
        return call(safesummary.v1 if mode == "session" else safesummary, kind, name, *values)

    if mode == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            inputs = [v1.placeholder(array.dtype) for array in fed]
            summary = v1.Summary.FromString(session.run(body(*inputs), dict(zip(inputs, fed))))
        fetched.extend(summary.value)
        return
    if mode == "function":
        body = tf.function(body, [tf.TensorSpec(None, x.dtype) for x in fed], autograph=False)
    elif mode == "xla":
        body = tf.function(body, jit_compile=True, autograph=False)
    with safesummary.create_file_writer(sys.argv[1]).as_default():
        assert body(*map(tf.constant, fed)).dtype == tf.bool


def main(scale=1):
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    examples = {"session": 50, **({} if IS_V1 else {"eager": 400, "function": 40, "xla": 20})}
    for mode, count in examples.items():
        seeded = settings(
            max_examples=count * int(scale),
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )

        @seeded
        @given(st.just(mode), KINDS, NAMES, DATA, NUMBERS, NUMBERS)
        def nothing_raises(mode, kind, name, data, step, number):
            check(mode, kind, name, data, step, number)

        nothing_raises()
    assert "error" not in safesummary.status().dropped, "a fault that we did not foresee"
    print(len(Log(sys.argv[1]).values()), len(fetched))


if __name__ == "__main__":
    main(*sys.argv[2:])
