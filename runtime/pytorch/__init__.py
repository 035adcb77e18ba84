"""Every use of torch's private interfaces."""
