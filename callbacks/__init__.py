"""The monitor and the profilers, free of any training framework."""
