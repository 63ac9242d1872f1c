"""Turning a Keras model and its loss into a step that can be compiled for one virtual node."""
