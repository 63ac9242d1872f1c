"""Copies files from where a job keeps them, which this machine may reach itself or only through a pod."""
