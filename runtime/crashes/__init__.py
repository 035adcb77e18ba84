"""Which rank died first, and why."""
