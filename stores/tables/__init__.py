"""Tables of posts, questions and pairs: reading, binding to pictures, importing and writing."""

from stores.tables.binding import bind_images
from stores.tables.imported import import_table, imported_table
from stores.tables.reader import ColumnMapping, TableSource, read_table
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
