"""An index on disk from keys to the rows of write-once files. It can always be made again from those files."""

from stores.index.index import FOLDER, Hits, Index, NewFile, grouped, key_sum
from stores.index.marks import Marks

__all__ = ["FOLDER", "Hits", "Index", "Marks", "NewFile", "grouped", "key_sum"]
