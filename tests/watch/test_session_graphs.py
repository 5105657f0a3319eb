"""A Session's graph stays the program's, and its updates are skipped however they are run."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, v1
from watching import finding, table

import safesummary

X = table(8, 4)
modes = pytest.mark.parametrize("mode", ["apply", "skip"])


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as running:
        yield running


def model(resource=not IS_V1):
    x = v1.placeholder(tf.float32, [None, 4], "x")
    weight = v1.get_variable("w", initializer=table(4, 4), use_resource=resource)
    return x, weight, tf.reduce_mean(tf.square(x @ weight))


def as_on_stock(program, mode):
    results = []
    for options in ({"disable": True}, {"disable": False, "watch": True, "bad_update": mode}):
        with safesummary.install(**options), tf.Graph().as_default(), v1.Session() as running:
            v1.set_random_seed(1)
            results.append(program(running))
    np.testing.assert_equal(*results)
    assert not safesummary.status().findings


@modes
@pytest.mark.parametrize("counts", [False, True])
def test_ops_keep_their_names_and_seeds_and_can_be_fetched(mode, counts):
    def program(session):
        x, weight, loss = model()
        optimizer = v1.train.AdamOptimizer()
        step = v1.train.get_or_create_global_step() if counts else None
        train = optimizer.minimize(loss, step, name="train")
        draw = tf.random.uniform([])
        session.run(v1.global_variables_initializer())
        session.run("train", {x: X})
        ops = [op for op in session.graph.get_operations() if not op.name.startswith("watch")]
        assert not [op for op in session.graph.get_operations() if "PyFunc" in op.type]
        fetched = session.run([draw, weight, optimizer._lr_t])
        return train.name, sorted(op.name for op in ops), fetched

    as_on_stock(program, mode)


@modes
def test_add_check_numerics_ops_checks_the_programs_tensors(mode):
    def program(session):
        x, _, loss = model()
        train = v1.train.AdamOptimizer().minimize(loss)
        later = v1.placeholder_with_default(1.0, [], "later")
        checks = v1.add_check_numerics_ops()
        session.run(v1.global_variables_initializer())
        session.run([train, checks], {x: X})
        with pytest.raises(tf.errors.InvalidArgumentError, match="later:0"):
            session.run(checks, {x: X, later: NAN})
        return len([op for op in session.graph.get_operations() if op.type == "CheckNumerics"])

    as_on_stock(program, mode)


@modes
def test_an_assignment_that_the_run_does_not_reach_is_not_evaluated(mode):
    def program(session):
        x, weight, loss = model()
        score, _ = v1.metrics.mean(x)  # whose variables are never initialized
        scale = v1.get_variable("scale", initializer=1.0, trainable=False)
        scale.assign(score)
        scale.assign(0 * scale / 0)
        train = v1.train.AdamOptimizer().minimize(loss * scale)
        session.run(v1.global_variables_initializer())
        session.run(train, {x: X})
        return session.run(weight)

    as_on_stock(program, mode)


@pytest.mark.parametrize("resource", [False, True])
def test_what_follows_a_skipped_update_still_runs(session, resource):
    safesummary.install(bad_update="skip")
    x, weight, loss = model(resource)
    step = v1.train.get_or_create_global_step()
    with tf.control_dependencies([v1.train.AdamOptimizer().minimize(loss, step)]):
        after = [tf.identity(loss), weight.read_value(), step.read_value()]
    session.run(v1.global_variables_initializer())
    np.testing.assert_equal(session.run(after, {x: NAN * X}), [NAN, table(4, 4), 0])
    assert session.run(after, {x: X})[2] == 1


@pytest.mark.parametrize("through", ["a placeholder", "the gradient itself"])
def test_fed_gradients_are_skipped(session, through):
    safesummary.install(bad_update="skip")
    _, weight, loss = model()
    (gradient,) = tf.gradients(loss, weight)
    fed = v1.placeholder(tf.float32, [4, 4]) if through == "a placeholder" else gradient
    train = v1.train.GradientDescentOptimizer(1.0).apply_gradients([(fed, weight)])
    session.run(v1.global_variables_initializer())
    for value in (1, NAN, 2):
        session.run(train, {fed: np.full([4, 4], value)})
    np.testing.assert_allclose(session.run(weight), table(4, 4) - 3, atol=1e-6)
    assert finding().update == 2


@modes
def test_an_imported_update_is_said_once_to_be_unwatched(mode, said):
    safesummary.install(watch=True, bad_update=mode)
    with tf.Graph().as_default():
        v1.train.AdamOptimizer().minimize(model()[2], name="train")
        exported = v1.train.export_meta_graph()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(exported)
        session.run(v1.global_variables_initializer())
        before = session.run("w:0" if IS_V1 else v1.trainable_variables()[0])
        assert not said()
        for _ in range(2):
            session.run("train", {"x:0": X})
        assert (session.run(v1.trainable_variables()[0]) != before).all()
    (line,) = said()
    assert "did not see being built" in line and ("cannot be skipped" in line) == (mode == "skip")


def test_a_run_that_fails_takes_no_number(session):
    safesummary.install(watch=True)
    x, _, loss = model()
    train = v1.train.AdamOptimizer().minimize(loss)
    session.run(v1.global_variables_initializer())
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(train)
    session.run(train, {x: NAN * X})
    assert finding().update == 1


def test_threads_may_share_a_session(session):
    safesummary.install(bad_update="skip")
    x, weight, loss = model()
    mean = v1.get_variable("mean", initializer=np.zeros(4, "f"), trainable=False)
    with tf.control_dependencies([mean.assign_sub(0.1 * (mean - tf.reduce_mean(x, 0)))]):
        train = v1.train.AdamOptimizer().minimize(loss + 0 * tf.reduce_sum(mean * weight))
    session.run(v1.global_variables_initializer())
    finished = []

    def work():
        for step in range(100):
            session.run(train, {x: NAN * X if step % 10 == 9 else X})
        finished.append(True)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 4 and np.isfinite(session.run(mean)).all()
    assert 40 <= safesummary.status().skipped_updates <= 40 * len(threads)


def test_watch_names_a_statistic_that_is_spoiled_beside_the_update(session):
    safesummary.install(watch=True)
    x, _, loss = model()
    variance = v1.get_variable("variance", initializer=1.0, trainable=False)
    average = variance.assign_sub(0.1 * (variance - tf.reduce_mean(tf.square(x * 1e30))))
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, average)
    train = v1.train.AdamOptimizer().minimize(loss)
    session.run(v1.global_variables_initializer())
    session.run([train, average], {x: X})
    assert "wrote NaN or Inf to 'variance'" in finding().text and finding().culprit == "Square"
    assert safesummary.status().skipped_updates == 0


def test_a_run_leaves_nothing_behind_in_the_graph(session):
    safesummary.install(bad_update="skip")
    x, _, loss = model()
    train = v1.train.AdamOptimizer().minimize(loss)
    session.run(v1.global_variables_initializer())
    names = dict(session.graph._names_in_use)
    session.run(train, {x: X})
    assert session.graph._names_in_use == names
