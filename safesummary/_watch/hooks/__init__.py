"""The functions that `install()` puts around TensorFlow's and Keras' own (`watch_routes.py`).

Each takes the function that it wraps as `stock`, calls it, and leaves the work to `step/`.
"""
