"""The core's patches of Python and NumPy, and its writes that go around an object's `__setattr__`.

A framework's private names and patches belong in the `internals` package of its back end. Tests keep such code out of
every other package.
"""
