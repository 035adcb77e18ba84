"""Measures what the machine can do, so that a slow job can be told from a slow machine."""
