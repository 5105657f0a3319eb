"""Step time of real models that log every weight and gradient."""

import keras
import tensorflow as tf

import safesummary

from . import resources, timing

PERIODS = (1, 10, 100)


def _convolutional(quick):
    layers = [keras.Input([32, 32, 3])]
    for filters in (8,) if quick else (32, 64, 128, 256):
        layers += [
            keras.layers.Conv2D(filters, 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.MaxPooling2D(),
        ]
    layers += [keras.layers.Flatten(), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)]
    return keras.Sequential(layers), tf.random.normal([32, 32, 32, 3])


def _transformer(quick):
    width = 16 if quick else 256
    inputs = keras.Input([32], dtype="int32")
    hidden = keras.layers.Dense(width)(keras.layers.CategoryEncoding(64, "one_hot")(inputs))
    for _ in range(1 if quick else 3):
        normed = keras.layers.LayerNormalization()(hidden)
        hidden = hidden + keras.layers.MultiHeadAttention(4, width // 4)(normed, normed)
        wide = keras.layers.Dense(4 * width, "gelu")(keras.layers.LayerNormalization()(hidden))
        hidden = hidden + keras.layers.Dense(width)(wide)
    outputs = keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(hidden))
    return keras.Model(inputs, outputs), tf.random.uniform([16, 32], 0, 64, tf.int32)


def measure(logdir, quick, model):
    network, batch = {"convolutional": _convolutional, "transformer": _transformer}[model](quick)
    labels = tf.range(len(batch)) % 10
    optimizer = keras.optimizers.SGD(1e-3)
    weights = network.trainable_variables
    optimizer.build(weights)

    def stepper(summary):
        writer = summary and summary.create_file_writer(logdir)

        @tf.function
        def train(step, period):
            with tf.GradientTape() as tape:
                logits = network(batch, training=True)
                loss = tf.reduce_mean(
                    tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                )
            gradients = tape.gradient(loss, weights)
            optimizer.apply_gradients(zip(gradients, weights))
            if summary:
                with summary.record_if(step % period == 0):
                    for index, (weight, gradient) in enumerate(zip(weights, gradients)):
                        summary.histogram(f"weight/{index}", weight, step)
                        summary.histogram(f"gradient/{index}", gradient, step)

        def steps(count, period):
            if writer:
                writer.set_as_default()
            for step in range(count):
                train(tf.constant(step, tf.int64), tf.constant(period, tf.int64))

        return steps

    steppers = {
        "no logging": stepper(None),
        "safesummary": stepper(safesummary),
        "stock": stepper(tf.summary),
    }
    first = {
        name: timing.seconds(lambda s=steps: s(1, 1), 1, resources.sync)
        for name, steps in steppers.items()
    }
    size = f"{network.count_params() / 1e6:.1f}M parameters in {len(weights)} tensors"
    for period in PERIODS[:1] if quick else PERIODS:
        actions = {name: lambda s=steps, p=period: s(p, p) for name, steps in steppers.items()}
        rounds = 1 if quick else 3 if period == 100 else 9
        for name, times in timing.race(actions, rounds, resources.sync).items():
            per_step = {key: value / period for key, value in times.items()}
            case = f"{model} ({size}), every {period}"
            yield {"case": case, "contender": name, "first_ms": 1e3 * first[name], **per_step}
