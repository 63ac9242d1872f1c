"""Every private name and every patch of code that is not ours.

Each function's docstring states what it assumes, and tests/trainer/compat checks that. `versions` lists the private
names. This file imports nothing, so that code without TensorFlow can use the modules that need none.
"""
