"""The policies that share a pool among jobs. They are pure functions, which know nothing of Kubernetes."""
