"""Who holds up a hung job, from the pending calls of its ranks."""
