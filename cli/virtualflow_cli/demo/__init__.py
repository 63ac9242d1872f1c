"""The training script and the data of `virtualflow demo`."""
