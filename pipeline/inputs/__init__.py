"""Listing the files that `--images` names (`find.py`) and reading their bytes (`read.py`).

Archives are read in `archives/`, and object stores in `remote/`. Nothing here decodes a picture.
"""
