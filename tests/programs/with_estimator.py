"""An Estimator with a histogram, which diverges by itself."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf


def build(logdir, learning_rate=100.0, summary_steps=1):
    def model(features, labels, mode):
        kernel = tf.get_variable("kernel", [4, 4])
        outputs = features @ kernel
        tf.summary.histogram("squares", tf.square(outputs))
        loss = tf.reduce_mean(tf.square(outputs - labels))
        optimizer = tf.train.GradientDescentOptimizer(learning_rate)
        update = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    config = tf.estimator.RunConfig(
        logdir, 0, summary_steps, save_checkpoints_steps=4, keep_checkpoint_max=2
    )
    return tf.estimator.Estimator(model, config=config)


def batch():
    inputs = tf.constant(np.random.RandomState(0).randn(16, 4), tf.float32)
    return inputs, inputs


def train(logdir, learning_rate=100.0):
    return [build(logdir, learning_rate).train(batch, steps=40).get_variable_value("kernel")]


if __name__ == "__main__":
    train(sys.argv[1])
