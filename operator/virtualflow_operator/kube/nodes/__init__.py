"""The cluster's nodes: how much of them is in use, and which are being drained."""
