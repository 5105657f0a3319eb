"""Keras `fit` with weight histograms, diverging. This file knows nothing of safesummary.

python keras_fit.py logs                              # histograms with NaN edges, in silence
safesummary run --stop-after 3 keras_fit.py logs      # a warning, then safesummary.Diverged
"""

import sys

import keras
import numpy as np


def train(logdir, learning_rate=2.0):
    keras.utils.set_random_seed(0)
    inputs = np.random.randn(64, 8).astype(np.float32)
    model = keras.Sequential(
        [
            keras.Input([8]),
            keras.layers.Dense(32, "leaky_relu", name="hidden"),
            keras.layers.Dropout(0.1, name="dropout"),
            keras.layers.Dense(1, name="head"),
        ],
        name="model",
    )
    model.compile(keras.optimizers.SGD(learning_rate), "mse")
    board = keras.callbacks.TensorBoard(logdir, histogram_freq=1, write_graph=False)
    model.fit(inputs, inputs[:, 0] * inputs[:, 1], 32, epochs=10, callbacks=[board], verbose=0)
    return model.get_weights()


if __name__ == "__main__":
    train(sys.argv[1])
