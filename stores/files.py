"""Durable writes, locks and folder listings that hold under crashes and concurrent readers."""

import errno
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from stores.errors import InputError, Pool5Error

T = TypeVar("T")
StrPath = str | os.PathLike[str]
SPARES = ".spare"  # the folder of a store that holds a second copy of each file that cannot be computed again
TEMPORARY = ".*.tmp"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        sync(path.parent)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to; on success it is synced and takes `path`'s place."""
    make_folder(path.parent)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")  # the dot hides it from pandas
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def copy_file(source: Path, target: Path) -> None:
    with atomic_path(target) as temporary:
        shutil.copyfile(source, temporary)


def clear_temporaries(folder: Path) -> None:
    """Delete what killed writers left. The caller holds the folder's lock."""
    for leftover in folder.glob(TEMPORARY):
        leftover.unlink(missing_ok=True)


@contextmanager
def exclusive(lock_path: Path, option: str = "--store") -> Iterator[None]:
    """Hold a lock that the kernel frees however the process ends. A second holder is refused at once.

    `option` is the one with which the user chose the folder.
    """
    try:
        file = lock_path.open("a")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        raise InputError(
            f"Cannot write to {lock_path.parent}: {error.strerror}. Use a store that you may change."
        ) from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Pool5Error(
                f"Another pool5 command is writing to {lock_path.parent}. Run this one again when it has ended."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
            raise InputError(
                f"The file system under {lock_path.parent} has no locks ({error.strerror}), which pool5 needs to keep "
                f"two writers apart. Put {option} on another disk, or mount this one with flock support."
            ) from None
        yield


def names_in(folder: Path, suffix: str | re.Pattern[str]) -> list[str]:
    """The visible names that end with `suffix`, or that match it whole if it is a pattern."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []
    if isinstance(suffix, str):
        return [name for name in names if name.endswith(suffix)]
    return list(filter(suffix.fullmatch, names))


def read_all(folder: Path, suffix: str | re.Pattern[str], read: Callable[[Path], T]) -> list[T]:
    """Read every file of a folder, in name order, while a writer may be merging them.

    Writers add the merged file before they delete its parts, so the result is whole once a fresh
    listing shows that none of the files read has gone and that it missed none the first time.
    """
    done: dict[str, T] = {}
    while True:
        names = names_in(folder, suffix)
        settled = names == names_in(folder, suffix)
        for name in names:
            if name not in done:
                try:
                    done[name] = read(folder / name)
                except FileNotFoundError:
                    if os.path.lexists(folder / name):  # a dead link would otherwise loop for ever
                        raise
                    settled = False
        if settled:
            return [done[name] for name in names]


def folder_bytes(folder: Path) -> int:
    total = 0
    for entry in os.scandir(folder):
        try:
            total += folder_bytes(Path(entry.path)) if entry.is_dir() else entry.stat().st_size
        except (FileNotFoundError, PermissionError):  # a writer's temporary file, or lost+found
            continue
    return total


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
