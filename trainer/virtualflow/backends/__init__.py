"""One package for each framework."""
