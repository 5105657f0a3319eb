"""Makes a traced update leave no mark, for `bad_update="skip"` and `"stop"`.

The optimizer's ops are built as ever, whichever optimizer it is. Each variable that they write is
then put back if the update is to be skipped. A branch around the optimizer would make a GPU wait
under XLA, and could not hold a strategy's synchronization.
"""

from __future__ import annotations

from typing import Sequence

from ..._tf import in_xla, tf, v1
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Handle
from ..._tf.types import Op, Tensor
from .check import on_host


def put_back(skip: Tensor, written: Sequence[tuple[Handle, Op]]) -> None:
    """Gives each variable the value that it had before that op wrote to it."""
    handles = [handle for handle, _ in written]
    _assign_if(skip, handles, [variables.read_before(*pair) for pair in written])


def put_back_since(skip: Tensor, start: int) -> None:
    """`put_back` for all that the ops from the position `start` on have written."""
    written = []
    for handle in variables.handles_in(v1.get_default_graph()):
        writers = [op for op in variables.writers(handle) if graphs.index_of(op) >= start]
        written += [(handle, op) for op in writers[:1]]
    if in_xla() or not written:  # XLA fuses the choice of old or new into the update itself
        put_back(skip, written)
        return
    # While a read of a variable is alive, an update copies the variable. So only a bad step reads.
    handles = [handle for handle, _ in written]
    dtypes = [variables.spec(handle).dtype for handle in handles]  # type: ignore[union-attr]
    with on_host():
        old = v1.cond(
            skip,
            lambda: list(map(variables.read, handles)),
            lambda: [tf.zeros([], dtype) for dtype in dtypes],
            strict=True,
        )
    variables.run_before(old[0].op.inputs[0].op, handles, [writer for _, writer in written])
    _assign_if(skip, handles, old)


def _assign_if(skip: Tensor, handles: list[Handle], values: list[Tensor]) -> None:
    def assign() -> None:
        for handle, value in zip(handles, values):
            variables.assign(handle, value)

    if in_xla():
        values = [tf.where(skip, old, variables.read(h)) for h, old in zip(handles, values)]
        assign()
    elif handles:
        with on_host():
            tf.cond(skip, assign, lambda: None)
