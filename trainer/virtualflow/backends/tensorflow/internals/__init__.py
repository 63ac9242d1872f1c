"""Every use of a private name of TensorFlow or Keras, and every patch of their code.

Each function's docstring states what it assumes, and a test checks that. `versions` has the releases for which this
holds, and lists the private names. This file imports no framework, so that `versions` can report a missing one.
"""
