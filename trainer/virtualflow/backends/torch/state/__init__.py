"""Saving and loading what a PyTorch script trains: its modules, its optimizers, and their settings."""
