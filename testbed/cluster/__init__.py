"""Driving a real cluster."""
