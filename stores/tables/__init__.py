"""Tables of posts, questions and pairs: reading them, binding them to pictures, importing and writing them.

Start at `reader`. A file is read by `formats`, cleaned by `parsing`, checked by `checks`, and becomes a `Table`.
"""

from stores.tables.binding import bind_images
from stores.tables.columns import ColumnMapping
from stores.tables.imported import import_table, imported_table
from stores.tables.reader import TableSource, read_table
from stores.tables.table import Table
from stores.tables.writer import write_rows

__all__ = [
    "ColumnMapping",
    "Table",
    "TableSource",
    "bind_images",
    "import_table",
    "imported_table",
    "read_table",
    "write_rows",
]
