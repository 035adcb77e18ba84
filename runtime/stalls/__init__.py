"""Finds stalls, and the rank at fault."""
