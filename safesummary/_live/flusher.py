"""Gets summaries to the disk: on a timer, before stopping a diverged run, and at exit."""

from __future__ import annotations

import atexit
import collections
import os
import threading
import time
import weakref
from typing import Any, Callable

from .._core import ledger, options
from .._core.guard import guard
from .._tf import eagerly, summaries

_TICK_SECONDS = 0.1

_targets: list[weakref.ref[Flushed]] = []
_orphans: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
_lock: threading.RLock
_finishing: threading.Lock
_exiting: threading.Event
_timer: threading.Thread


class Flushed:
    """Something that is flushed every `period` seconds for as long as it is alive."""

    def __init__(self, period: float) -> None:
        self.period, self.due = period, time.monotonic() + period
        with _lock:
            _targets.append(weakref.ref(self))
            if _timer.ident is None:
                _timer.start()

    def flush(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """The last flush. What cannot be written now is counted as dropped."""
        self.flush()


def when_collected(owner: object, action: Callable[[], None]) -> None:
    """Runs `action` soon after `owner` is gone, but not from the garbage collector.

    That may interrupt any code, such as code that holds a lock or is building a graph.
    """
    weakref.finalize(owner, _orphans.append, (os.getpid(), action)).atexit = False


def finish_orphans() -> None:
    with _finishing:
        while _orphans:
            process, action = _orphans.popleft()
            if process == os.getpid():
                with guard("flush"), eagerly():
                    action()


def stop_if_diverged() -> None:
    if ledger.must_stop():
        ledger.status()  # brings in what XLA steps have recorded
        for target in _alive():
            target.flush()
        writer = summaries.default_writer()
        if writer is not None:
            with guard("flush", "writer"), eagerly():
                writer.flush()
        ledger.stop()


def _alive() -> list[Any]:
    with _lock:
        alive = [target for target in (ref() for ref in _targets) if target is not None]
        _targets[:] = map(weakref.ref, alive)
    return alive


def _flush_what_is_due() -> None:
    for target in _alive():
        if time.monotonic() >= target.due:
            target.due = time.monotonic() + target.period
            with guard("flush"):
                target.flush()


def _run() -> None:
    while not _exiting.wait(_TICK_SECONDS):
        # Errors belong to the program's own thread if they are to be raised.
        if not options.current().strict:
            _flush_what_is_due()
            finish_orphans()


@atexit.register
def _at_exit() -> None:
    _exiting.set()
    if _timer.is_alive():
        _timer.join()
    ledger.status()
    for target in _alive():
        target.finish()
    finish_orphans()
    ledger.say_digest()


def _start_afresh() -> None:
    """A forked child has no timer, and must not write its parent's summaries again."""
    global _lock, _finishing, _exiting, _timer
    _lock, _finishing, _exiting = threading.RLock(), threading.Lock(), threading.Event()
    _timer = threading.Thread(target=_run, name="safesummary", daemon=True)
    _targets.clear()


_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
