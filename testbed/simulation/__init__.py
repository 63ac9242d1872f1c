"""A whole job in one process, from one seed: the real operator and workers on a simulated clock, network and disk."""
