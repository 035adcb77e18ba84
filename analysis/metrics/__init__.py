"""The figures of a window: times, waiting and traffic."""
