"""Everything in the operator that knows Kubernetes, with a folder or a file for each kind of resource."""
