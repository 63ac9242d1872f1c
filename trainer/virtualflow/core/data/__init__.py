"""The order of examples, and positions in it."""
