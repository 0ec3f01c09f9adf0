"""An index on disk from 16-byte keys to the rows of write-once files. It can always be made again from those files.

The catalog has one over its parts, and each feature set has one over its shards.
"""

from stores.index.flags import EntryFlags
from stores.index.index import FOLDER, Hits, Index, NewFile, grouped, key_sum

__all__ = ["FOLDER", "EntryFlags", "Hits", "Index", "NewFile", "grouped", "key_sum"]
