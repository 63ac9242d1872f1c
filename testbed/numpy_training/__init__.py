"""Elastic training in NumPy alone. It shows that the trainer's core needs no TensorFlow, and the simulation runs it."""
