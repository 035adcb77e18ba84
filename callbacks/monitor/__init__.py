"""The TimeMonitor, free of any framework."""
