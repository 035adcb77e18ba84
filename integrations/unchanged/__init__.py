"""Watches a script that has no line of ours."""
