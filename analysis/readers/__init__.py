"""Finds trace files, and has each summarised by the reader of its kind."""
