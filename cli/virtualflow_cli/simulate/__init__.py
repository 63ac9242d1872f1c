"""The simulator of `virtualflow simulate`, which replays a trace of jobs through the operator's own policies."""
