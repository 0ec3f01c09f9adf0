"""Images in, store out: find, read and hash, screen, decode, run the networks, write."""

from pipeline.run import extract
from pipeline.summary import Summary, TooManySetAside

__all__ = ["Summary", "TooManySetAside", "extract"]
