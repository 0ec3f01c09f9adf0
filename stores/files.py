"""File operations that are safe under crashes and concurrent readers: atomic writes, locks and listings."""

import errno
import fcntl
import functools
import gzip
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stores.errors import Busy, InputError, damaged

StrPath = str | os.PathLike[str]
SPARES = ".spare"  # the folder of a store that holds a second copy of each file that cannot be computed again
TEMPORARY = ".*.tmp"
FOLDER_FILES = 10_000  # more shards or catalog parts than this go into numbered subfolders
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs"}


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder, to the disk."""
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


def write_json_gz(path: Path, value: object) -> None:
    """Write JSON atomically. It is compressed for the sake of gzip's checksum."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(gzip.compress(json.dumps(value).encode(), 1, mtime=0))


def read_json_gz(path: Path) -> Any:
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise damaged(path, error) from None


def version_of(path: Path) -> list[int] | None:
    """The inode, size and change time of a file or folder, which tell when it changes. None if it is missing."""
    try:
        with stale_as_missing():
            descriptor = os.open(path, os.O_RDONLY)  # on NFS, opening asks the server and `stat` may not
            try:
                info = os.fstat(descriptor)
            finally:
                os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [info.st_ino, info.st_size, info.st_ctime_ns]


@contextmanager
def stale_as_missing() -> Iterator[None]:
    """Turn NFS's "stale file handle", for a file that another host has deleted, into FileNotFoundError."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise FileNotFoundError(errno.ENOENT, "deleted by another host", error.filename) from error


@functools.lru_cache(maxsize=1024)
def is_local(folder: Path) -> bool:
    """Whether a folder is on a local disk. Only there does a memory map stay valid once its file is deleted."""
    import psutil

    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))  # the innermost comes last
    return bool(mounts) and mounts[-1].fstype in _LOCAL_FILE_SYSTEMS


def clear_temporaries(folder: Path) -> None:
    """Delete the temporary files that killed writers left. The caller holds the folder's lock."""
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
            raise Busy(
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
    """The sorted names in a folder that end with `suffix`, or match it if it is a pattern. Dot files are left out."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []
    if isinstance(suffix, str):
        return [name for name in names if name.endswith(suffix)]
    return [name for name in names if suffix.fullmatch(name)]


def folder_bytes(folder: Path, skip: Collection[str] = ()) -> int:
    """The size of all the files under a folder, apart from its own entries named in `skip`."""
    total = 0
    for entry in os.scandir(folder):
        if entry.name in skip:
            continue
        try:
            total += folder_bytes(Path(entry.path)) if entry.is_dir() else entry.stat().st_size
        except (FileNotFoundError, PermissionError):  # a writer's temporary file, or lost+found
            continue
    return total


def human_bytes(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if count < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"
