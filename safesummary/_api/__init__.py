"""The functions and classes of `tf.summary`, with stock's signatures."""
