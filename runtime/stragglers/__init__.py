"""Stragglers and slowdowns, found from step times alone."""
