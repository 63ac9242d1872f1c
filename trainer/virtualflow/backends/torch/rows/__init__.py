"""Cutting a batch into virtual nodes without changing what the script's function means.

`analysis` finds out what the function does with its rows, and the result is a `Division`. `training` carries that out,
and checks on every step that it still fits. `evaluation` weights the means of whole batches.
"""
