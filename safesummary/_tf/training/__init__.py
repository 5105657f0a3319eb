"""The parts of TensorFlow and Keras that only watch and the patches need, and no summary does."""
