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

    def run():
        strategy.run(step, [values])

    record(log, "eager" if mode == "eager" else "function", run, summary=summary)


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


@pytest.mark.parametrize("around", ["nothing", "cond"])
def test_replicas_log_before_and_after_they_meet(around, log):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def scalar(tag, x):
        write = lambda: safesummary.scalar(tag, x, 0)  # noqa: E731
        return tf.cond(x > 0, write, lambda: False) if around == "cond" else write()

    def step(x):
        scalar("before", x)
        tf.debugging.check_numerics(x, "x")
        tf.cond(x > 0, lambda: safesummary.scalar("between", x / 2, 0), lambda: False)
        total = tf.distribute.get_replica_context().all_reduce("sum", x * 1)
        scalar("after", total)

    record(log, "function", lambda x: strategy.run(step, [x]), 1.0)
    own = [value for _, value in log.values() if "fraction" not in value.tag]
    assert [float(tf.make_ndarray(value.tensor)) for value in own] == [1, 0.5, 2]


@pytest.mark.slow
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


@pytest.mark.lenient
def test_a_variable_that_cannot_be_read_is_reported_with_tensorflows_reason(log, said):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        apart = tf.Variable(1.0, synchronization=tf.VariableSynchronization.ON_READ)
    with pytest.raises(ValueError) as stock:
        tf.convert_to_tensor(apart)
    with safesummary.create_file_writer(log.path).as_default():
        safesummary.scalar("data", apart, 0)
        safesummary.scalar("step", 1.0, apart)
        safesummary.histogram("list", [apart, apart], 0)
    reason = f"could not read a SyncOnReadVariable (ValueError: {str(stock.value)[:40]}"
    assert [reason in line for line in said()] == [True] * 3
