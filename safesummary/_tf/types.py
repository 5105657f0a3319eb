"""Names for what TensorFlow leaves untyped. A checker cannot enforce them, but a reader can."""

from __future__ import annotations

from typing import Any

Tensor = Any
"""A dense tensor, eager or symbolic."""
TensorLike = Any
"""Whatever a user passes where a tensor is expected."""
Values = Any
"""A dense tensor of real numbers or bools."""
Int = Any
"""A Python int, or an integer scalar tensor."""
Bool = Any
"""A Python bool, or a boolean scalar tensor."""
String = Any
"""A `str`, `bytes`, or a string scalar tensor."""
DType = Any
Op = Any
Graph = Any
Proto = Any
"""A protocol buffer message."""
SummaryWriter = Any
"""A TF2 writer: ours or stock's."""
