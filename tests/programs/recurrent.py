"""A recurrent model on `while_loop` that turns NaN late, with images and two writers."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf


def train(logdir, learning_rate=0.01, growth=1.25):
    frames = np.random.RandomState(0).randn(6, 16, 4).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        kernel, rate = tf.get_variable("kernel", [8, 4]), tf.placeholder(tf.float32, [])
        _, state = tf.while_loop(
            lambda time, _: time < len(frames),
            lambda time, state: (time + 1, tf.concat([state, tf.gather(frames, time)], 1) @ kernel),
            (0, tf.zeros([16, 4])),
        )
        loss = tf.reduce_mean(tf.square(state - frames[0]))
        tf.summary.scalar("loss", loss)
        tf.summary.histogram("state", state)
        tf.summary.image("states", tf.reshape(state, [1, 16, 4, 1]))
        update = tf.train.GradientDescentOptimizer(rate).minimize(loss)
        summaries = tf.summary.merge_all()
        writers = [tf.summary.FileWriter(f"{logdir}/{name}") for name in ("train", "test")]
        session.run(tf.global_variables_initializer())
        for step in range(60):
            writers[step % 5 == 4].add_summary(session.run(summaries), step)
            session.run(update, {rate: learning_rate * growth**step})
        for writer in writers:
            writer.close()
        return [session.run(kernel)]


if __name__ == "__main__":
    train(sys.argv[1])
