"""A rank's place in its job, and its link to the other ranks."""
