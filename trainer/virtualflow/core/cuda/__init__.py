"""NVIDIA's driver and libraries, where TensorFlow does not reach them for us."""
