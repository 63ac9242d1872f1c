"""The script's own loop as a call of the core's: `vf.epochs`, its state, and `vf.evaluate`."""
