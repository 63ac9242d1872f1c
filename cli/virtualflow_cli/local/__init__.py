"""Runs a job as processes on one machine, under the same control loop that the operator runs on a cluster."""
