"""Pure: the policies that share a pool among jobs."""
