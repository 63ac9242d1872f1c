"""Jobs as processes on one machine."""
