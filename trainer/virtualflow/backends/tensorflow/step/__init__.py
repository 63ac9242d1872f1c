"""One training step in TensorFlow.

`tracer` traces a step into the phases of `phase`, and `compiled` runs those on a group of workers. `node` holds what
the script's code sees during the trace, `sharding` finds how the nodes' values combine, `update` applies the summed
gradients, and `functions` compiles and calls all of these.
"""
