"""Submits and manages jobs on a cluster, from notebooks and pipelines. It needs no TensorFlow or PyTorch."""

from virtualflow_cli.remote.cluster import Cluster
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_cli.remote.job import RemoteJob

__all__ = ["Cluster", "ClusterError", "RemoteJob"]
