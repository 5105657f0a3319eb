"""NaN on a replica other than 0."""

import concurrent.futures
import json
import socket

import pytest
import tensorflow as tf
from support import NAN, python, record, script, succeeded

import safesummary

pytestmark = pytest.mark.tf2


def run_mirrored(summary, log, mode):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    rows = [tf.constant([1.0, 2.0]), tf.constant([1.0, NAN])]
    values = strategy.experimental_distribute_values_from_function(
        lambda context: rows[context.replica_id_in_sync_group]
    )

    def step(x):
        summary.histogram("h", x, 7)
        summary.scalar("clean", x[0], 7)

    if mode == "xla":
        step = tf.function(step, jit_compile=True)
    outer = "eager" if mode == "eager" else "function"
    record(log, outer, lambda: strategy.run(step, [values]), summary=summary)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_mirrored_replicas_report_what_stock_hides(mode, strict, log, stock_log, said):
    safesummary.configure(strict=strict)
    run_mirrored(tf.summary, stock_log, "eager")
    run_mirrored(safesummary, log, mode)
    assert log.own_bytes() == stock_log.own_bytes()
    assert log.fractions("h") == {7: 0} and log.fractions("h/replica_1") == {7: 0.5}
    assert [tag for tag in log.tags() if "replica" in tag] == ["nonfinite/h/replica_1/fraction"]
    (line,) = said()
    assert "'h/replica_1' is not finite at step 7" in line


def test_two_workers_finish_when_only_the_chief_logs(tmp_path, log):
    program = script(
        tmp_path,
        """
        import sys
        import tensorflow as tf
        import safesummary as summary

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        chief = strategy.cluster_resolver.task_id == 0
        writer = summary.create_file_writer(sys.argv[1]) if chief else summary.create_noop_writer()

        def replica(step):
            summary.histogram("h", [1.0, tf.where(step == 1, float("nan"), 2.0)], step)
            return tf.distribute.get_replica_context().all_reduce("sum", tf.constant(1.0))

        train = tf.function(lambda step: strategy.run(replica, [step]))
        with writer.as_default():
            print([float(train(tf.constant(step, tf.int64))) for step in range(3)])
        """,
    )
    with socket.socket() as first, socket.socket() as second:
        for free in (first, second):
            free.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return python(program, log.path, TF_CONFIG=config, no_proxy="127.0.0.1")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for worker in list(pool.map(work, range(2))):
            assert succeeded(worker).stdout == "[2.0, 2.0, 2.0]\n"
    assert log.fractions("h") == {0: 0, 1: 0.5, 2: 0}
