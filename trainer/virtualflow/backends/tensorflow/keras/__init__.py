"""Keras's `fit`, `evaluate` and `predict` on virtual nodes.

The public functions in `fit`, `train` and `inference` check their arguments and open the data. `tracing` turns the
model into a step, `tasks` runs that step in Keras's loops, `callbacks` runs the script's callbacks, and `state` holds
what workers send to each other and save.
"""
