"""Reading a text file or a pipe that lists paths and URLs, one a line."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pipeline.inputs import formats
from stores.errors import InputError

SUFFIXES = ("", ".txt", ".lst", ".list")
CHUNK_CHARACTERS = 1 << 20


def is_list(path: str) -> bool:
    if Path(path).suffix.lower() not in SUFFIXES:
        return False
    if not os.path.isfile(path):
        return os.path.exists(path) and Path(path).is_fifo()  # such as <(ls), which can be read only once
    with open(path, "rb") as file:
        head = file.read(formats.HEAD_BYTES)
    return not (formats.image_format(head) or formats.archive_format(head, path))


@contextmanager
def open_list(path: str) -> Iterator[tuple[str, Iterator[str]]]:
    """Gives the folder that the list's relative paths start from, and its entries."""
    with (
        open(path, encoding="utf-8-sig", errors="surrogateescape") as original,
        tempfile.TemporaryFile("w+", encoding="utf-8-sig", errors="surrogateescape") as copy,
    ):
        while chunk := original.read(CHUNK_CHARACTERS):  # the list is read twice, and a pipe can be read only once
            if "\0" in chunk:
                raise InputError(f"{path} is not a list of paths in UTF-8.")
            copy.write(chunk)
        relative_paths = (entry for entry in _entries(copy) if not os.path.isabs(entry) and "://" not in entry)
        base = _base_folder(path, relative_paths)
        yield base, _entries(copy)


def _entries(text: IO[str]) -> Iterator[str]:
    """The lines from the start, without quotes, blank lines and comments."""
    text.seek(0)
    for line in text:
        entry = line.strip().strip('"')
        if entry and not entry.startswith("# "):
            yield entry


def _base_folder(list_path: str, relative_paths: Iterable[str]) -> str:
    """Relative paths start from the list's folder or from the current one: whichever has the files."""
    if not os.path.isfile(list_path):  # a pipe has no folder
        return os.getcwd()
    list_folder = os.path.realpath(os.path.dirname(list_path))
    folders = dict.fromkeys([list_folder, os.getcwd()])
    for relative_path in relative_paths:
        folder_by_file = {}
        for folder in folders:
            path = os.path.join(folder, relative_path)
            if os.path.exists(path):
                folder_by_file[os.path.realpath(path)] = folder
        if len(folder_by_file) > 1:
            files = " or ".join(folder_by_file)
            raise InputError(f"{relative_path}, in {list_path}, could be {files}. List absolute paths.")
        if folder_by_file:
            (folder,) = folder_by_file.values()
            return folder
    return list_folder
