"""One reader for each file format. A reader gives the cells as they are written, and `parsing` cleans them.

To add a format, write a function that returns a `RawTable`, and give it a suffix in `stores.tables.files.read_file`.
"""
