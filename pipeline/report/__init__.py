"""`report`: one HTML page about a store."""

from pipeline.report.page import report

__all__ = ["report"]
