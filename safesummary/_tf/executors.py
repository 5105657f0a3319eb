"""Asynchronous eager execution, under which an op or a call returns before it has run.

TensorFlow's own Python class for an executor waits for all its ops whenever an instance is dropped,
even one that was made only to ask a question. So this goes to the functions beneath that class.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tensorflow.compat import v2 as tf
from tensorflow.python.eager import context, executor

_IS_V1 = tf.version.VERSION.startswith("1.")

if not _IS_V1:
    from tensorflow.python import pywrap_tfe

    _get = pywrap_tfe.TFE_ContextGetExecutorForThread
    _set = pywrap_tfe.TFE_ContextSetExecutorForThread
    _is_async = pywrap_tfe.TFE_ExecutorIsAsync
    _let_go = pywrap_tfe.TFE_DeleteExecutor


def is_asynchronous() -> bool:
    """Whether this thread's ops are only queued."""
    runtime = _runtime()
    if runtime is None:
        return False
    current = _get(runtime)
    try:
        return _is_async(current)
    finally:
        _let_go(current)


def wait() -> None:
    """Waits for this thread's queued ops. The error of one is raised, and stays for the next op."""
    if is_asynchronous():
        context.context().executor.wait()


@contextlib.contextmanager
def synchronously() -> Iterator[None]:
    """Ops in this block have run when they return, and do not wait for those that are queued."""
    if not is_asynchronous():
        yield
        return
    before = _get(_runtime())
    own = executor.new_executor(enable_async=False)
    _set(_runtime(), own.handle())
    try:
        yield
    finally:
        _set(_runtime(), before)
        _let_go(before)


def _runtime() -> Any:
    """None until eager execution has started, and in TensorFlow 1."""
    return None if _IS_V1 else context.context()._context_handle
