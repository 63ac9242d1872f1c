"""Starts local workers as forks of a process that has done their imports."""
