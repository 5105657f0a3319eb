"""Healthy float16 training, whose scaled gradients overflow now and then by design.

python mixed_precision.py logs             # each overflow leaves a corrupt histogram
safesummary run mixed_precision.py logs    # each is counted
safesummary report logs                    # "passing", not "diverged"
"""

import sys

import keras
import numpy as np
import tensorflow as tf


def train(logdir, initial_scale=2.0**15, steps=120):
    keras.utils.set_random_seed(0)
    inputs = np.random.randn(64, 8).astype(np.float32)
    targets = inputs[:, :1] * inputs[:, 1:2]
    model = keras.Sequential(
        [
            keras.Input([8]),
            keras.layers.Dense(32, "relu", dtype="mixed_float16", name="hidden"),
            keras.layers.Dense(1, dtype="mixed_float16", name="head"),
        ]
    )
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.01), initial_scale=initial_scale, dynamic_growth_steps=10
    )
    is_keras_3 = hasattr(optimizer, "scale_loss")

    @tf.function
    def train_step(step):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(inputs), tf.float32) - targets))
            scaled = optimizer.scale_loss(loss) if is_keras_3 else optimizer.get_scaled_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_weights)
        tf.summary.scalar("loss", loss, step)
        for name, gradient in zip(("hidden", "head"), gradients[::2]):
            tf.summary.histogram(f"gradient/{name}", gradient, step)
        gradients = gradients if is_keras_3 else optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))

    with tf.summary.create_file_writer(logdir).as_default():
        for step in range(steps):
            train_step(tf.constant(step, tf.int64))
    return model.get_weights()


if __name__ == "__main__":
    train(sys.argv[1])
