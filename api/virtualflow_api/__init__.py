"""The job model, and the messages between the operator and its workers."""

__version__ = "0.4.0"
