"""Images in, store out: find, read and hash, screen, decode, run the networks, write."""

from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.extract import extract

__all__ = ["Interrupted", "Summary", "TooManySetAside", "extract"]
