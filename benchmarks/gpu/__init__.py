"""Benchmarks for a GPU.

python -m benchmarks.gpu              # needs TensorFlow and a card: real models, and ways to count

For a GPU host that has JAX but no TensorFlow, and for no GPU at all:

python -m benchmarks.gpu.export       # needs TensorFlow; writes kernels/
python -m benchmarks.gpu.run          # needs JAX; checks and times them
python -m benchmarks.gpu.compile_only # needs jax[cuda12], but no GPU; targets an H100
"""
