"""The short runs of a script that `virtualflow check` compares."""
