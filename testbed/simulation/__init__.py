"""A whole job in one process, from one seed: the real operator loop and workers on a simulated clock, network and disk."""
