"""A run: its identity, threads, files and end."""
