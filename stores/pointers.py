"""The small files that version control leaves in place of large ones that were not fetched."""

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
    """What kind of pointer begins so, and the remedy."""
    if _LFS.match(head):
        return "a Git LFS pointer; run git lfs pull"
    return "a git-annex pointer; run git annex get" if _ANNEX.match(head) else None


def describe_link(path: StrPath) -> str | None:
    """The same for a link whose target is missing."""
    return describe(os.fsencode(os.readlink(path))) if os.path.islink(path) else None


def check(path: StrPath) -> None:
    """Refuse a pointer that was given as a table."""
    with suppress(OSError):  # the table's reader has the words for that
        if os.path.isfile(path):
            with open(path, "rb") as file:
                pointer = describe(file.read(HEAD_BYTES))
        else:
            pointer = DVC if os.path.exists(f"{path}.dvc") else describe_link(path)
        if pointer:
            raise InputError(f"{path} is only {pointer}.")
