"""Graph-mode fine-tuning with too high a learning rate. This file knows nothing of safesummary.

python finetune.py logs              # a histogram raises InvalidArgumentError
safesummary run finetune.py logs     # finishes, and keeps logs/last_finite/
safesummary report logs
"""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf


def train(logdir, learning_rate=1.0):
    inputs = np.random.RandomState(0).randn(64, 8).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        features = tf.nn.leaky_relu(inputs @ tf.get_variable("body/kernel", [8, 32]))
        outputs = tf.nn.dropout(features, rate=0.1) @ tf.get_variable("head/kernel", [32, 1])
        loss = tf.reduce_mean(tf.square(outputs - inputs[:, :1] * inputs[:, 1:2]))
        tf.summary.scalar("loss", loss)

        optimizer = tf.train.GradientDescentOptimizer(learning_rate)
        gradients = optimizer.compute_gradients(loss)
        for gradient, variable in gradients:
            tf.summary.histogram(variable.name, variable)
            tf.summary.histogram(variable.name + "/gradient", gradient)
        update, summaries = optimizer.apply_gradients(gradients), tf.summary.merge_all()

        saver = tf.train.Saver(max_to_keep=3)
        session.run(tf.global_variables_initializer())
        with tf.summary.FileWriter(logdir, session.graph) as writer:
            for epoch in range(12):
                writer.add_summary(session.run(summaries), epoch)
                session.run(update)
                saver.save(session, os.path.join(logdir, "model"), epoch)
        return session.run(tf.trainable_variables())


if __name__ == "__main__":
    train(sys.argv[1])
