"""Works with jobs on a cluster, through their owner's kubeconfig. `virtualflow_client` exports the public part."""
