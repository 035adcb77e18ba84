"""An analysis as JSON, CSV, SQLite and a timeline."""
