"""The plan, the ETA, and their way to the log and the sinks."""
