"""From the training thread's marks to timed steps."""
