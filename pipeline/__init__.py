"""Images in, store out: find, read and hash, screen, decode, run the networks, write."""

from pipeline.embed import UnusableImage, embed, unload
from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.extract import extract

__all__ = ["Interrupted", "Summary", "TooManySetAside", "UnusableImage", "embed", "extract", "unload"]
