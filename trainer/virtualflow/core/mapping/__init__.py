"""Pure: the mapping, the tree, and balancing."""
