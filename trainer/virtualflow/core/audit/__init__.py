"""Checking results by computing them twice, and recording each step."""
