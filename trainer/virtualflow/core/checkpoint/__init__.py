"""Checkpoints and step records: their formats, writing them, and resuming from them."""
