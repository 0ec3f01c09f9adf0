"""Listing the files that `--images` names. Nothing is opened but folders and lists of paths."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from pipeline.inputs import path_lists, patterns, system_folders
from pipeline.inputs.listing import Listing, Part
from pipeline.inputs.remote import objects
from pipeline.inputs.spool import Spool
from pipeline.items import File, stamp_of, unreadable
from stores import manifest
from stores.batches import batched
from stores.errors import InputError
from stores.files import StrPath
from stores.names import escape, full_path, holds, unescape

NAMES_AT_ONCE = 65_536
T = TypeVar("T")


def find(images: Iterable[StrPath], store: Path, part: Part | None = None) -> Listing:
    """List each file that `images` names, once. The store's own files are left out."""
    finder = Finder(store, Listing(part))
    for given in images:
        finder.add(os.fspath(given))
    return finder.finish()


class Folder(NamedTuple):
    """A folder that is still to be walked."""

    source: str  # of its files, in the catalog
    path: str
    is_link: bool = False  # a symbolic link that the walk of another folder came upon


class Finder:
    """Collects the folders and files of each `--images`, and then fills a listing with every file once."""

    def __init__(self, store: Path, listing: Listing) -> None:
        self._listing = listing
        self._store = os.path.realpath(store)
        self._folders: list[Folder] = []
        self._single_files = Spool()  # the escaped `source` and full `path` of files that were named one by one
        self._walked: set[str] = set()  # real paths of folders

    def add(self, given: str) -> None:
        """Take one value of `--images`."""
        if "://" in given:
            self._add_objects(objects.list_url(given), given)
            return
        given = os.path.expanduser(given)
        if os.path.isdir(given):
            self._add_folder(given)
        elif path_lists.is_list(given):
            self._add_list(given)
        else:
            self._add_file_or_pattern(given)

    def finish(self) -> Listing:
        self._list_folders()
        self._list_single_files()
        self._listing.flush()
        return self._listing

    def _add_folder(self, given: str) -> None:
        real = os.path.realpath(given)
        if holds(self._store, real):
            raise InputError(f"{given} is the store, or is inside it. Give --store another folder.")
        self._folders.append(Folder(source=real, path=real))
        if system_folders.is_inside_one(real):
            self._listing.wanted_system_paths.add(escape(real))

    def _add_list(self, path: str) -> None:
        with path_lists.open_list(path) as (base, entries):
            for batch in _batches(entries):
                self._add_paths(base, [entry for entry in batch if "://" not in entry])
                self._add_objects(objects.look_up([entry for entry in batch if "://" in entry]))

    def _add_file_or_pattern(self, given: str) -> None:
        folder, matches = patterns.expand_on_disk(given)
        source = os.path.realpath(folder)
        for names in _batches(matches):
            self._add_paths(source, names)
            for name in system_folders.wanted_paths(given, names):
                path = os.path.normpath(os.path.join(source, name))
                self._listing.wanted_system_paths.add(escape(path))

    def _add_paths(self, base: str, names: list[str]) -> None:
        """Take paths that are absolute or start from `base`. The source of those outside `base` is `/`."""
        file_sources, file_paths = [], []
        base_prefix = os.path.join(base, "")
        for name in names:
            path = os.path.normpath(name if name.startswith("/") else base_prefix + name)
            source = base if (path + "/").startswith(base_prefix) else "/"
            if os.path.isdir(path):
                self._folders.append(Folder(source, path))
            else:
                file_sources.append(escape(source))
                file_paths.append(escape(path))
        self._single_files.append(pa.table({"source": file_sources, "path": file_paths}))

    def _add_objects(self, files: Iterable[File], given: str = "") -> None:
        for batch in _batches(files):
            urls = (full_path(file.source, file.path) for file in batch)
            self._listing.wanted_system_paths.update(system_folders.wanted_paths(given, urls))
            for file in batch:
                self._listing.add(file.source, file.path, file.size, file.mtime, file.stamp, file.problem)

    def _list_folders(self) -> None:
        # Outer folders go first and links last, so that a file gets its plainest name and is listed once.
        pending = deque(sorted(self._folders, key=lambda folder: folder.path))
        while pending:
            folder = pending.popleft()
            real = os.path.realpath(folder.path)
            would_loop = folder.is_link and holds(real, folder.source)
            if real not in self._walked and not would_loop:
                links = self._walk(folder.source, folder.path, real)
                pending.extend(Folder(folder.source, link, is_link=True) for link in sorted(links))
            elif folder.is_link:
                self._list_problem(folder.source, folder.path, "link to a folder: it is listed already, or would loop")

    def _walk(self, source: str, top: str, real_top: str) -> list[str]:
        """List the files in a folder's tree, and return the links to folders in it."""
        escaped_source = escape(source)
        prefix_length = len(os.path.join(source, ""))
        pending = [(top, real_top)]
        links = []
        while pending:
            folder, real = pending.pop()
            if real in self._walked or holds(self._store, real) or _is_a_store(folder):
                continue
            self._walked.add(real)
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            pending.append((entry.path, os.path.join(real, entry.name)))
                        elif entry.is_symlink() and os.path.isdir(entry.path):
                            links.append(entry.path)
                        else:
                            self._list_file(escaped_source, escape(entry.path[prefix_length:]), entry.path)
            except OSError as error:
                if folder == source:
                    raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
                self._list_problem(source, folder, str(unreadable(error)))
        return links

    def _list_single_files(self) -> None:
        """List those that the walk of a folder has not listed."""
        store_prefix = self._store + "/"
        for files in self._single_files:
            for source, escaped_path in zip(files["source"].to_pylist(), files["path"].to_pylist(), strict=True):
                location = unescape(escaped_path)
                folder, _, _ = location.rpartition("/")
                if folder not in self._walked and not location.startswith(store_prefix):
                    prefix_length = len(source.removesuffix("/")) + 1
                    self._list_file(source, escaped_path[prefix_length:], location)

    def _list_file(self, source: str, path: str, location: str) -> None:
        """`source` and `path` are escaped, as in the catalog. `location` is the full path on the disk."""
        try:
            info = os.stat(location)
        except OSError as error:
            self._listing.add(source, path, problem=str(unreadable(error)))
            return
        problem = None if stat.S_ISREG(info.st_mode) else "not a regular file"
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        self._listing.add(source, path, info.st_size, info.st_mtime_ns // 1000, stamp, problem)

    def _list_problem(self, source: str, location: str, problem: str) -> None:
        self._listing.add(escape(source), escape(os.path.relpath(location, source)), problem=problem)


def _batches(values: Iterable[T]) -> Iterator[list[T]]:
    return batched(values, lambda _: 1, NAMES_AT_ONCE)


def _is_a_store(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, manifest.FILE)) and os.path.isdir(os.path.join(folder, "catalog"))
