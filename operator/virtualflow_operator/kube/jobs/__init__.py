"""A VirtualFlowJob in a cluster: its stored object, its workers' pods, and the other objects that it owns."""
