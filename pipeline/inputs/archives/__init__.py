"""Files that hold many pictures, streamed and never unpacked to disk. `reader.py` picks the module for each format."""
