"""Keras's fit, evaluate and predict on virtual nodes."""
