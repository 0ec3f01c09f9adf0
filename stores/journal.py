"""The paths behind the features that a run wrote before it was interrupted.

A shard reaches the disk before its catalog rows do. The run notes its paths first, so that `remove` can find them by
name even after `kill -9`. The notes are dropped when the run finishes, and kept when it does not.
"""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from stores import parquet
from stores.files import make_folder

RUN_FOLDER = ".run"  # the current writer's scratch space
FOLDER = ".unfinished"  # while it exists, features with no catalog row have a known cause
SUFFIX = ".paths"
SCHEMA = pa.schema([("path", pa.large_string()), ("content_hash", pa.string())])


def note(root: Path, paths: Sequence[str], hashes: Sequence[str]) -> None:
    """Call this before writing a shard, with the full path of each of its images."""
    parquet.write(root / RUN_FOLDER / f"{uuid.uuid4().hex}{SUFFIX}", pa.table([list(paths), list(hashes)], SCHEMA))


def _notes(root: Path, folder: str) -> list[Path]:
    return list((root / folder).glob(f"*{SUFFIX}"))


def read(root: Path) -> pa.Table:
    notes = _notes(root, FOLDER) + _notes(root, RUN_FOLDER)
    groups = []
    for path in notes:
        with suppress(FileNotFoundError):  # its run has just ended
            groups += parquet.salvage(path)
    return pa.concat_tables([SCHEMA.empty_table(), *groups])


def end_run(root: Path, finished: bool) -> None:
    """Clear the scratch space. The caller holds the store's lock."""
    if not finished and (root / RUN_FOLDER).exists():
        try:
            make_folder(root / FOLDER)
            for path in _notes(root, RUN_FOLDER):
                path.replace(root / FOLDER / path.name)
        except OSError:  # the disk is full, so the next writer does it
            return
    shutil.rmtree(root / RUN_FOLDER, ignore_errors=True)


def is_unfinished(root: Path) -> bool:
    """Whether a run is under way, or an interrupted one is on record."""
    return (root / RUN_FOLDER).exists() or (root / FOLDER).exists()
