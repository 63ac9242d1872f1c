"""A worker's own process: its clock, its agent, its reports and the call that it is in."""
