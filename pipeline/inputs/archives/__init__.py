"""Readers for files that hold many pictures. They stream the members, and never unpack them to disk.

`registry.py` lists the formats, and `reader.py` calls the module for each.
"""
