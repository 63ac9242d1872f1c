"""What a worker needs from its machine and process: time, threads, signals, and the operator's line to it."""
