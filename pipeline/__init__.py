"""Images in, store out: find, read and hash, screen, decode, run the networks, write."""

from pipeline.execution.summary import Summary, TooManySetAside
from pipeline.extract import extract

__all__ = ["Summary", "TooManySetAside", "extract"]
