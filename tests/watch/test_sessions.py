"""Watch in a Session."""

import pytest
import tensorflow as tf
from support import IS_V1, NAN, python, succeeded, v1
from watching import ONES, root, text, watched

import safesummary

pytestmark = watched


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as running:
        yield running


def minimize(session, loss_of):
    x = v1.placeholder(tf.float32, [None, 2], "x")
    weight = v1.get_variable("w", initializer=[1.0, 1.0], use_resource=False)
    hidden = 2 * x
    train = v1.train.GradientDescentOptimizer(0.0).minimize(tf.reduce_sum(loss_of(hidden * weight)))
    session.run(v1.global_variables_initializer())
    return x, hidden, train


def test_a_session_logs_to_its_file_writer_and_stops(session, log):
    safesummary.configure(stop_after=2, watch_histograms=1)
    writer = v1.summary.FileWriter(log.path)
    x, _, train = minimize(session, root)
    assert session.run({"train": train}, {x: 2 * ONES}) == {"train": None}
    session.run(train, {"x:0": -ONES})
    with pytest.raises(safesummary.Diverged):
        session.run(train, {x: ONES})
    writer.close()
    assert log["watch/gradient_norm"][1] == pytest.approx(18**0.5)
    assert log.steps("watch/finding") == [2] and log.steps("watch/gradients/w") == [1]


def test_a_feed_inside_the_model_does_not_make_the_session_ask_for_more(session):
    _, hidden, train = minimize(session, tf.square)
    session.run(train, {hidden: ONES})
    session.run(train, {hidden: NAN * ONES})
    assert text().startswith("update 2 is") and "1 of 1 gradients are not finite" in text()


def test_a_fed_constant_is_replayed_as_it_was_fed(session):
    shift = tf.constant(0.0)
    x, _, train = minimize(session, lambda h: root(h + shift))
    session.run(train, {x: ONES, shift: -3})
    assert "was -1, and the sqrt of a negative number is NaN." in text()


def test_an_update_inside_a_sessions_cond_is_said_to_be_unwatched(session, said):
    weight = v1.get_variable("w", initializer=1.0, use_resource=True)
    optimizer = v1.train.GradientDescentOptimizer(1.0)
    tf.cond(tf.constant(True), lambda: optimizer.minimize(weight * 1), tf.no_op)
    assert said()[0].endswith(
        "a Session cannot fetch from a function, cond or loop; left this update unwatched."
    )


@pytest.mark.skipif(not IS_V1, reason="TensorFlow 2 builds these from functions")
def test_v1_conds_and_loops_still_train_and_are_seen_past(session):
    def loss_of(h):
        h = tf.cond(
            tf.reduce_sum(h) > 0,
            lambda: tf.cond(h[0, 0] > 9, lambda: -h, lambda: 2 * h),
            lambda: h * h,
        )
        return root(tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * h), (0, h))[1])

    x, _, train = minimize(session, loss_of)
    for sign in (1, -1, 0):
        session.run(train, {x: sign * ONES})
    assert text().startswith("update 3 is") and "the backward pass of Sqrt" in text()


@pytest.mark.slow
def test_the_replay_starts_the_eager_runtime_with_the_sessions_config():
    source = """
import safesummary, tensorflow.compat.v1 as v1
from tensorflow.python.eager import context
safesummary.install(watch=True)
with v1.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 3})) as session:
    weight = v1.get_variable("w", initializer=0.0, use_resource=False)
    train = v1.train.GradientDescentOptimizer(1.0).minimize(v1.sqrt(weight))
    session.run(weight.initializer)
    assert context.context()._context_handle is None
    session.run(train)
assert safesummary.status().findings[0].culprit == "Sqrt"
assert sum(":CPU:" in name for name in context.context().devices()) == 3
"""
    succeeded(python("-c", source))
