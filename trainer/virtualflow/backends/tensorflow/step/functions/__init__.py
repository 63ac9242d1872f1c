"""Tracing TensorFlow functions, compiling them with XLA where it helps, and calling them quickly."""
