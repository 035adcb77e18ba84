"""Recording torch.profiler windows in a live job, and getting their traces off it."""
