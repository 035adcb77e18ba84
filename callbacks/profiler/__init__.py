"""The profilers, free of any framework."""
