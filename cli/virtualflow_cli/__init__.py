"""This package is the `virtualflow` command. Start reading at `commands/`, which has one module for each command."""
