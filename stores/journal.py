"""Notes of the path and hash of each image that has features but no catalog row, so that `remove` finds it by name.

A shard reaches the disk before its catalog rows do, so a run notes its paths first. The notes are dropped once the
rows are written, and kept when the run does not finish. `forget` likewise notes what it has yet to free.
"""

import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from stores import parquet
from stores.files import make_folder, names_in

RUN_FOLDER = ".run"  # the current writer's scratch space
FOLDER = ".unfinished"  # the notes of interrupted runs. While it exists, features with no row are not damage.
FORGOTTEN = ".forgotten"  # the notes of contents whose rows `forget` dropped, and that it has not freed
SUFFIX = ".paths"
SCHEMA = pa.schema([("path", pa.large_string()), ("content_hash", pa.string())])


def note(root: Path, paths: Sequence[str], hashes: Sequence[str], task: int = 0) -> None:
    """Call this before writing a shard, with the full path of each of its images."""
    write(root / RUN_FOLDER, pa.table([list(paths), list(hashes)], SCHEMA), f"{task}-")


def write(folder: Path, rows: pa.Table, prefix: str = "") -> Path:
    path = folder / f"{prefix}{uuid.uuid4().hex}{SUFFIX}"
    parquet.write(path, rows.cast(SCHEMA))
    return path


def drop_notes(root: Path, tasks: Collection[int]) -> None:
    """Delete the notes of these tasks, once the catalog has their rows."""
    for path in files(root, RUN_FOLDER):
        task = int(path.name.partition("-")[0])
        if task in tasks:
            path.unlink()


def files(root: Path, folder: str) -> list[Path]:
    return [root / folder / name for name in names_in(root / folder, SUFFIX)]


def read(paths: Iterable[Path]) -> Iterator[tuple[Path, pa.Table]]:
    """Each file of notes, with as much of it as can be read."""
    for path in paths:
        with suppress(FileNotFoundError):  # its run has just ended
            yield path, pa.concat_tables([SCHEMA.empty_table(), *parquet.salvage(path)])


def end_run(root: Path, finished: bool) -> None:
    """Delete the scratch space, but keep the notes of a run that did not finish. The caller holds the store's lock."""
    if not finished and (root / RUN_FOLDER).exists():
        try:
            make_folder(root / FOLDER)
            for path in files(root, RUN_FOLDER):
                path.replace(root / FOLDER / path.name)
        except OSError:  # the disk is full, so the next writer does it
            return
    shutil.rmtree(root / RUN_FOLDER, ignore_errors=True)


def is_unfinished(root: Path) -> bool:
    """Whether a run is under way, or an interrupted one is on record."""
    return (root / RUN_FOLDER).exists() or (root / FOLDER).exists()
