"""Everything that turns images into a feature store. Each module here is one command or call, such as `extract`, or is
shared by the stages. Each folder is a stage."""

from pipeline.embed import UnusableImage, embed, unload
from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.extract import extract

__all__ = ["Interrupted", "Summary", "TooManySetAside", "UnusableImage", "embed", "extract", "unload"]
