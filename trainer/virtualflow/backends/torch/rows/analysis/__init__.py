"""Following the batch axis through a function's operations.

The function is traced on a node's rows, and on the same rows twice over. Whatever doubles counts rows, be it an axis or
a Python number. Rules then say whether each operation treats those rows separately. Values play no part, and an
operation with no rule needs the whole batch, so a missing rule costs time and never changes a result.
"""
