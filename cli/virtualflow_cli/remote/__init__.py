"""Jobs on a cluster, as their owner's kubeconfig reaches them. `virtualflow_client` is its public face."""
