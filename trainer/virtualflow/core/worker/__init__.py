"""Runs any task as one of a job's workers: the threads, sockets, signals and storage around the protocol."""
