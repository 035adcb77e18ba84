"""report.html: one file that needs no network."""

from .build import Report, report

__all__ = ["Report", "report"]
