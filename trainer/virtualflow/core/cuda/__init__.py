"""Bindings to NVIDIA's driver and libraries, for what a framework does not do for us."""
