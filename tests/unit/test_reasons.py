"""The reason that is given for each op, from plain arrays."""

import numpy as np
import pytest
from readings import INF, NAN, facts

from safesummary._watch.decide import reasons

FORWARD = [  # the type of the op, its inputs, and the reason
    ("Log", [[1, 0]], "log(0) is infinite"),
    ("Log", [[-1]], "the log of a negative number is NaN"),
    ("Log1p", [[-1]], "log1p(-1) is infinite"),
    ("Sqrt", [[-4]], "the sqrt of a negative number is NaN"),
    ("Rsqrt", [[0]], "rsqrt(0) is infinite"),
    ("Acos", [[0, 1.5]], "the acos of a number outside -1 to 1, such as 1.5, is NaN"),
    ("Asin", [[-2]], "the asin of a number outside -1 to 1, such as -2, is NaN"),
    ("Acosh", [[0]], "the acosh of a number below 1 is NaN"),
    ("Log1p", [[1, -1]], "log1p(-1) is infinite"),
    ("Atanh", [[-1]], "atanh(-1) is infinite"),
    ("Erfinv", [[0, 1]], "erfinv(1) is infinite"),
    ("Erfinv", [[-1]], "erfinv(-1) is infinite"),
    ("Erfinv", [[0, 1.5]], "the erfinv of a number outside -1 to 1, such as 1.5, is NaN"),
    ("Lgamma", [[-2]], "lgamma is infinite at 0, -1, -2 and so on"),
    ("Digamma", [[1, 0]], "digamma has no finite value at 0, -1, -2 and so on"),
    ("Digamma", [[-2]], "digamma has no finite value at 0, -1, -2 and so on"),
    ("RealDiv", [[0, 1], [0, 1]], "it divided 0 by 0"),
    ("RealDiv", [[1], [0]], "it divided by 0"),
    ("RealDiv", [[1e30], [1e-30]], "the result overflows float32, which ends at 3.4028e+38"),
    ("Reciprocal", [[0]], "it divided by 0"),
    ("Pow", [[-1], [0.5]], "a negative number to a fractional power is NaN"),
    ("Pow", [[0], [-1]], "0 to a negative power is infinite"),
    ("Mul", [[0], [-INF]], "0 times Inf is NaN"),
    ("Exp", [[100]], "the result overflows float32, which ends at 3.4028e+38"),
    ("Mean", [[], [0]], "its input was empty, and the mean of no values is NaN"),
    (
        "Cholesky",
        [[[1, 2], [2, 1]]],
        "the matrix is not positive definite: its lowest eigenvalue is -1",
    ),
    (
        "Softmax",
        [[[0, 1], [-INF, -INF]]],
        "a whole row of its input was -Inf, at [1]: all of that row is masked",
    ),
    # No reason is given that the inputs do not show.
    ("Log", [[1, 2]], None),
    ("Erfinv", [[-0.5, 0.5]], None),
    ("Digamma", [[-1.5, 0.5, 2]], None),
    ("Mul", [[1], [INF]], None),
    ("Expint", [[-1]], None),
    ("AnOpWithNoRule", [[0]], None),
]

BACKWARD = [  # the type of the forward op, its inputs, and the reason
    ("Sqrt", [[0, 4]], "the gradient of sqrt at 0 is infinite"),
    ("Acos", [[0, 1]], "the gradient of acos at -1 and 1 is infinite"),
    ("RealDiv", [[1], [0]], "the gradient of a division by 0 is infinite"),
    ("MatMul", [[1e30], [1e30]], "its gradient overflows float32, which ends at 3.4028e+38"),
    ("Pow", [[0, 1], [0.5]], "the gradient of a power below 1, at a base of 0, is infinite"),
    ("Pow", [[0, 1], [100]], None),
    ("Sqrt", [[1, 4]], None),
    ("RealDiv", [[0], [1]], None),
]


@pytest.mark.parametrize("op, inputs, reason", FORWARD)
def test_the_reason_for_a_bad_result(op, inputs, reason):
    arrays = [np.array(values, np.float32) for values in inputs]
    assert reasons.forward(op, arrays, result=facts(NAN)) == reason


@pytest.mark.parametrize("op, inputs, reason", BACKWARD)
def test_the_reason_for_a_bad_gradient(op, inputs, reason):
    assert reasons.backward(op, [facts(*values) for values in inputs], facts(INF)) == reason
