"""One adapter per training framework, and the sinks for orchestrators."""
