"""The exit waits for the very end of our threads."""

import threading
import time

import pytest

from safesummary._live import worker


@pytest.fixture(autouse=True)
def exit_undone():
    yield
    worker.exiting = False


@pytest.mark.parametrize("has_gone_idle", [False, True])
def test_the_exit_waits_until_a_thread_has_freed_its_locals(has_gone_idle, monkeypatch):
    """TensorFlow frees a thread's graph without the GIL. If Python ends meanwhile, it aborts."""
    is_freeing = threading.Event()
    is_freed = threading.Event()
    local = threading.local()

    class Graph:
        def __del__(self):
            is_freeing.set()
            time.sleep(0.1)
            is_freed.set()

    def work():
        if not hasattr(local, "graph"):
            local.graph = Graph()

    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.01 if has_gone_idle else 60)
    own = worker.Worker(work)
    assert own.wait()
    if has_gone_idle:
        assert is_freeing.wait(60)
    worker.end_threads()
    assert is_freed.is_set()


def test_a_thread_that_begins_after_the_exit_leaves_the_work_to_the_caller(monkeypatch):
    unstarted = []
    runners = []
    own = worker.Worker(lambda: runners.append(threading.current_thread()))
    with monkeypatch.context() as slow:
        slow.setattr(worker._thread, "start_new_thread", lambda *call: unstarted.append(call))
        own.wake()
    worker.end_threads()
    run, args = unstarted[0]
    late = threading.Thread(target=run, args=args)
    late.start()
    late.join()
    assert own.wait() and runners == [threading.current_thread()]
