"""Real tflearn. Prints a digest of the final weights for each `tensorboard_verbose`."""

import hashlib
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.util import nest


def train(logdir, learning_rate, verbose):
    nest.is_sequence = getattr(nest, "is_sequence", None) or nest.is_nested  # tflearn needs it
    import tflearn

    # With the older variables tflearn's updates race its gradients, and no two runs agree.
    tf.enable_resource_variables()
    inputs = np.random.RandomState(0).randn(32, 4).astype(np.float32)
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        hidden = tflearn.fully_connected(tflearn.input_data([None, 4]), 8, bias_init="uniform")
        head = tflearn.fully_connected(hidden, 4)
        sgd = tflearn.regression(head, "default", "sgd", "mean_square", None, learning_rate)
        model = tflearn.DNN(sgd, 0, verbose, logdir)
        model.fit(inputs, inputs, 20, shuffle=False, snapshot_epoch=False, run_id=f"v{verbose}")
        model.trainer.summ_writer.close()
        print("weights", hashlib.sha256(model.get_weights(head.W).tobytes()).hexdigest())


if __name__ == "__main__":
    for level in sys.argv[3:] or "123":
        train(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 50.0, int(level))
