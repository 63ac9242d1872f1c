"""The scripts that `virtualflow doctor` runs, each in a process of its own."""
