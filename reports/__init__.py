"""Results as text, JSON, CSV, SQLite and HTML."""
