"""Files on a volume or in an object store, and what to do when that storage fails."""
