"""Recognises the pointer files that Git LFS, git-annex and DVC leave in place of files that were not fetched."""

import os
import re
from contextlib import suppress

from stores.errors import InputError
from stores.files import StrPath

HEAD_BYTES = 512
DVC = "a DVC pointer; run dvc pull"
_LFS = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/")
_ANNEX = re.compile(rb"(/|[\w./-]*\.git/([\w./-]+/)?)annex/objects/")  # a pointer file, or the target of a link


def describe(head: bytes) -> str | None:
    """Given a file's first bytes, name its kind of pointer and the remedy. Return None for any other file."""
    if _LFS.match(head):
        return "a Git LFS pointer; run git lfs pull"
    return "a git-annex pointer; run git annex get" if _ANNEX.match(head) else None


def describe_link(path: StrPath) -> str | None:
    """Like `describe`, for a symbolic link whose target is missing."""
    if not os.path.islink(path):
        return None
    return describe(os.fsencode(os.readlink(path)))


def check(path: StrPath) -> None:
    """Refuse a pointer that was given as a table."""
    with suppress(OSError):  # the table's reader reports a file that cannot be read
        if os.path.isfile(path):
            with open(path, "rb") as file:
                pointer = describe(file.read(HEAD_BYTES))
        elif os.path.exists(f"{path}.dvc"):
            pointer = DVC
        else:
            pointer = describe_link(path)
        if pointer:
            raise InputError(f"{path} is only {pointer}.")
