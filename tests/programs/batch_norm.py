"""A network with batch normalisation, whose summaries are gathered in a list."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf


def train(logdir, learning_rate=30.0):
    inputs = np.random.RandomState(0).randn(32, 4).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        hidden, summaries = tf.constant(inputs), []
        for name in ("first", "second"):
            with tf.variable_scope(name):
                hidden = hidden @ tf.get_variable("kernel", [4, 4])
                mean, variance = tf.nn.moments(hidden, [0])
                offset, scale = tf.get_variable("offset", [4]), tf.get_variable("scale", [4])
                hidden = tf.nn.batch_normalization(hidden, mean, variance, offset, scale, 1e-3)
                summaries.append(tf.summary.histogram("variance", variance))
                summaries.append(tf.summary.histogram("output", hidden))
        loss = tf.reduce_mean(tf.square(hidden - inputs))
        merged = tf.summary.merge([*summaries, tf.summary.scalar("loss", loss)])
        update = tf.train.GradientDescentOptimizer(learning_rate).minimize(loss)
        session.run(tf.global_variables_initializer())
        with tf.summary.FileWriter(logdir) as writer:
            for step in range(60):
                writer.add_summary(session.run(merged), step)
                session.run(update)
        return session.run(tf.trainable_variables())


if __name__ == "__main__":
    train(sys.argv[1])
