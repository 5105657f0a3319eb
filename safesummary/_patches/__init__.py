"""`install()`: what is patched in TensorFlow and Keras, and how."""
