"""`compare`: train variants or settings of one model over several seeds, and tabulate their test results."""

from models.compare.command import compare
from models.compare.table import Comparison

__all__ = ["Comparison", "compare"]
