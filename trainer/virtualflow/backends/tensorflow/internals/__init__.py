"""Every private name and every patch of code that is not ours.

Each function's docstring states what it assumes, and a test checks that. `versions` has the releases
that this holds for, and lists the private names. Neither this file nor `python` imports a framework, since the worker
uses them.
"""
