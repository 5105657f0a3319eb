"""The models that are trained, each with one batch. A `quick` one only shows that the code runs."""

import keras
import tensorflow as tf
from keras import layers


def resnet(quick):
    size, batch = (8, 2) if quick else (224, 64)
    if quick:
        stack = [layers.Conv2D(4, 3), layers.GlobalAveragePooling2D()]
        network = keras.Sequential([keras.Input([size, size, 3]), *stack])
    else:
        network = keras.applications.ResNet50(weights=None, classifier_activation=None)
    labels = tf.range(batch) % network.outputs[0].shape[-1]
    return network, tf.random.normal([batch, size, size, 3]), labels


def language_model(quick):
    """GPT-2 small's sizes, with one matrix for the input and the output."""
    vocabulary, length, width, heads, depth = (
        (32, 4, 8, 2, 1) if quick else (50257, 1024, 768, 12, 12)
    )
    tokens = keras.Input([length], dtype="int32")
    table = SharedTable(vocabulary, length, width)
    hidden = table(tokens)
    for _ in range(depth):
        normed = layers.LayerNormalization()(hidden)
        attention = layers.MultiHeadAttention(heads, width // heads)
        hidden = hidden + attention(normed, normed, use_causal_mask=True)
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(hidden))
        hidden = hidden + layers.Dense(width)(wide)
    network = keras.Model(tokens, table(layers.LayerNormalization()(hidden), to_logits=True))
    text = tf.random.uniform([4, length + 1], 0, vocabulary, tf.int32)
    return network, text[:, :-1], text[:, 1:]


class SharedTable(layers.Layer):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.words = self.add_weight(shape=[vocabulary, width], initializer="random_normal")
        self.places = self.add_weight(shape=[length, width], initializer="random_normal")

    def call(self, x, to_logits=False):
        if to_logits:
            return keras.ops.matmul(x, keras.ops.transpose(self.words))
        return keras.ops.take(self.words, x, axis=0) + self.places


BY_NAME = {"ResNet-50": resnet, "GPT-2 small": language_model}
