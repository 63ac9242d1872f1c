"""VirtualFlowPools in a cluster: what their jobs hold, and what each job is granted."""
