"""What tests and benchmarks share: jobs of real processes, clusters, and the simulation."""
