"""Traces in, results out. Nothing here imports torch."""
