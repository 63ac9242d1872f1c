"""Applying the summed gradients to the variables."""
