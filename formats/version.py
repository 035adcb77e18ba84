"""The package's version, and that of the files it writes."""

VERSION = "0.2.0"
FORMAT = 1
