"""Makes the writes of a traced step leave no mark, for `bad_update="skip"` and `"stop"`.

The program's ops are built as ever. Each variable that they write is then put back if the step is
to be skipped. A branch around the optimizer would make a GPU wait under XLA, and could not hold a
strategy's synchronization.
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

from ...._tf import in_xla, tf, v1
from ...._tf.training import graphs, variables
from ...._tf.training.variables import Handle
from ...._tf.types import DType, Op, Tensor
from ...replay import origins
from ..placement import is_small, on_host

_SUMMAND_AT = {
    **dict.fromkeys(("AssignAddVariableOp", "AssignSubVariableOp"), 1),
    **dict.fromkeys(("ResourceScatterAdd", "ResourceScatterSub"), 2),
}
"""For each op that adds to a variable, the index of the input that it adds."""


@origins.span(origins.UPDATE)  # so that these ops are not taken for the program's writes
def put_back(skip: Tensor, written: Sequence[tuple[Handle, Op]]) -> None:
    """Gives each variable the value that it had before that op wrote to it."""
    handles = [handle for handle, _ in written]
    _assign_if(skip, handles, [variables.read_before(*pair) for pair in written])


@origins.span(origins.UPDATE)
def cancel_since(skip: Tensor, start: int) -> None:
    """Undoes the ops from the position `start` on. `skip` must not depend on any of them."""
    written = []
    zero = functools.lru_cache(None)(lambda dtype: tf.zeros([], dtype))
    for handle in variables.handles_in(v1.get_default_graph()):
        writers = variables.writers_since(handle, start)
        if (in_xla() or is_small(variables.spec(handle))) and all(map(_can_be_muted, writers)):
            for writer in writers:
                _mute(skip, handle, writer, zero)
        elif writers and not in_xla() and _writes_some_rows(handle, writers):
            for writer in writers:
                _leave_no_rows(skip, writer)
        elif writers:
            written.append((handle, writers[0]))
    if in_xla() or not written:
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


def _can_be_muted(writer: Op) -> bool:
    return writer.type == "AssignVariableOp" or writer.type in _SUMMAND_AT


def _mute(skip: Tensor, handle: Handle, writer: Op, zero: Callable[[DType], Tensor]) -> None:
    """Makes the op itself change nothing.

    If the old values were chosen only afterwards, XLA would keep each of Adam's slots twice.
    """
    index = _SUMMAND_AT.get(writer.type, 1)
    given = writer.inputs[index]
    if writer.type in _SUMMAND_AT:
        neutral = zero(given.dtype)
    else:
        neutral = variables.read_before(handle, writer)
    graphs.replace_input(writer, index, tf.where(skip, neutral, given))


def _writes_some_rows(handle: Handle, writers: list[Op]) -> bool:
    return variables.is_large(variables.spec(handle)) and all(map(_row_inputs, writers))


def _row_inputs(writer: Op) -> list[int]:
    """For a sparse write, the positions of its indices and of its values."""
    names = [argument.name for argument in writer.op_def.input_arg]
    found = [at for at, name in enumerate(names) if name in ("indices", "grad", "updates")]
    return found if len(found) == 2 and all(writer.inputs[at].shape.rank for at in found) else []


def _leave_no_rows(skip: Tensor, writer: Op) -> None:
    """Gives a sparse write nothing to do, so that its table need not be copied."""
    for index in _row_inputs(writer):
        given = writer.inputs[index]
        with on_host():
            count = tf.where(skip, 0, tf.shape(given)[0])
        graphs.replace_input(writer, index, given[:count])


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
