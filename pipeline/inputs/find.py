"""From what `--images` names to a listing of files. Nothing is opened but folders and lists of paths."""

import glob
import os
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from pipeline.inputs import formats, patterns, remote, system_folders
from pipeline.inputs.listing import Listing, Part
from pipeline.inputs.spool import Spool
from pipeline.items import stamp_of, unreadable
from stores import manifest
from stores.batches import batched
from stores.errors import InputError
from stores.files import StrPath
from stores.names import escape, full_path, unescape

NAMES_AT_ONCE = 65_536


class Finder:
    """Takes each `--images` in turn, then lists every file once."""

    def __init__(self, store: Path, listing: Listing) -> None:
        self._listing = listing
        self._store = os.path.realpath(store)
        self._walked: set[str] = set()  # real paths of folders
        self._folders: list[tuple[str, str]] = []  # (source, path), walked before single files are added
        self._files = Spool()  # the same for the files that were named one by one, escaped

    def add(self, given: str) -> None:
        if "://" in given:
            return self._add_remote(given, remote.listing(given))
        given = os.path.expanduser(given)
        if os.path.isdir(given):
            real = os.path.realpath(given)
            if (real + "/").startswith(self._store + "/"):
                raise InputError(f"{given} is the store, or is inside it. Give --store another folder.")
            self._folders.append((real, real))
            if system_folders.holds(real):
                self._listing.asked_for.add(escape(real))
        elif _is_list(given):
            self._add_list(given)
        else:
            folder, matches = _matches(given)
            source = os.path.realpath(folder)
            for names in batched(matches, lambda _: 1, NAMES_AT_ONCE):
                self._add_under(source, names)
                for name in system_folders.spelled_out(given, names):
                    self._listing.asked_for.add(escape(os.path.normpath(os.path.join(source, name))))

    def _add_under(self, base: str, names: list[str]) -> None:
        sources, paths = [], []
        inside = os.path.join(base, "")
        for name in names:
            path = os.path.normpath(name if name.startswith("/") else inside + name)
            source = base if (path + "/").startswith(inside) else "/"
            if os.path.isdir(path):
                self._folders.append((source, path))
            else:
                sources.append(escape(source))
                paths.append(escape(path))
        self._files.append(pa.table({"source": sources, "path": paths}))

    def _add_remote(self, given: str, rows: Iterable[tuple]) -> None:
        for batch in batched(rows, lambda _: 1, NAMES_AT_ONCE):
            self._listing.asked_for.update(system_folders.spelled_out(given, (full_path(*row[:2]) for row in batch)))
            for row in batch:
                self._listing.add(row)

    def _add_list(self, file: str) -> None:
        text = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
        with open(file, **text) as stream, tempfile.TemporaryFile("w+", **text) as copy:  # type: ignore[call-overload]
            while chunk := stream.read(1 << 20):  # a pipe can be read only once
                if "\0" in chunk:
                    raise InputError(f"{file} is not a list of paths in UTF-8.")
                copy.write(chunk)
            base = _base_of_list(file, (line for line in _lines(copy) if not os.path.isabs(line) and "://" not in line))
            for lines in batched(_lines(copy), lambda _: 1, NAMES_AT_ONCE):
                self._add_under(base, [line for line in lines if "://" not in line])
                self._add_remote("", remote.objects([line for line in lines if "://" in line]))

    def finish(self) -> Listing:
        # Outer folders go first and links last, so that a file gets its plainest name and is listed once.
        pending = deque((source, path, False) for source, path in sorted(self._folders, key=lambda pair: pair[1]))
        while pending:
            source, path, is_link = pending.popleft()
            real = os.path.realpath(path)
            if real not in self._walked and not (is_link and (source + "/").startswith(os.path.join(real, ""))):
                pending += [(source, link, True) for link in sorted(self._walk(source, path, real))]
            elif is_link:
                self._note(source, path, "link to a folder: it is listed already, or would loop")
        for named in self._files:
            for source, escaped in zip(named["source"].to_pylist(), named["path"].to_pylist(), strict=True):
                path = unescape(escaped)
                if path.rpartition("/")[0] not in self._walked and not path.startswith(self._store + "/"):
                    self._add_file(source, escaped[len(source.removesuffix("/")) + 1 :], path)
        return self._listing.finish()

    def _note(self, source: str, path: str, problem: str) -> None:
        self._listing.add((escape(source), escape(os.path.relpath(path, source)), 0, 0, 0, problem))

    def _walk(self, source: str, top: str, real_top: str) -> list[str]:
        """List a folder's tree, and return the links to folders in it."""
        escaped_source, cut = escape(source), len(os.path.join(source, ""))
        folders, links = [(top, real_top)], []
        while folders:
            folder, real = folders.pop()
            if real in self._walked or (real + "/").startswith(self._store + "/") or _is_store(folder):
                continue
            self._walked.add(real)
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            folders.append((entry.path, os.path.join(real, entry.name)))
                        elif entry.is_symlink() and os.path.isdir(entry.path):
                            links.append(entry.path)
                        else:
                            self._add_file(escaped_source, escape(entry.path[cut:]), entry.path)
            except OSError as error:
                if folder == source:
                    raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
                self._note(source, folder, str(unreadable(error)))
        return links

    def _add_file(self, source: str, name: str, path: str) -> None:
        """`source` and `name` are escaped."""
        try:
            info = os.stat(path)
        except OSError as error:
            return self._listing.add((source, name, 0, 0, 0, str(unreadable(error))))
        problem = None if stat.S_ISREG(info.st_mode) else "not a regular file"
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        self._listing.add((source, name, info.st_size, info.st_mtime_ns // 1000, stamp, problem))


def _is_store(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, manifest.FILE)) and os.path.isdir(os.path.join(folder, "catalog"))


def _matches(given: str) -> tuple[str, Iterable[str]]:
    """The folder that a file or a pattern starts from, and the paths that it names there."""
    if os.path.lexists(given):
        return os.path.dirname(given), [os.path.basename(given)]
    if not patterns.is_pattern(given):
        raise InputError(f"{given} does not exist. Check --images, and that its disk is mounted.")
    folder, choices = patterns.split(given, os.path.isdir)
    return folder, _chosen(given, folder, choices)


def _chosen(given: str, folder: str, choices: Iterable[str]) -> Iterator[str]:
    is_empty = True
    for choice in choices:
        if os.path.lexists(folder + choice):
            names: Iterable[str] = [choice]
        elif patterns.has_wildcard(choice):
            names = glob.iglob(choice.lstrip("/"), root_dir=folder or ".", recursive=True)
        else:
            raise InputError(f"{folder}{choice} does not exist, and {given} names it.")
        for name in names:
            is_empty = False
            yield name
    if is_empty:
        raise InputError(f"No file matches {given}.")


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    lines = (line.strip().strip('"') for line in text)
    return (line for line in lines if line and not line.startswith("# "))


def _is_list(path: str) -> bool:
    if Path(path).suffix.lower() not in ("", ".txt", ".lst", ".list"):
        return False
    if not os.path.isfile(path):
        return os.path.exists(path) and Path(path).is_fifo()  # such as <(ls), which can be read only once
    with open(path, "rb") as file:
        head = file.read(formats.HEAD_BYTES)
    return not (formats.image_format(head) or formats.archive_format(head, path))


def _base_of_list(file: str, relative: Iterable[str]) -> str:
    """Relative paths start from the list's folder or from the current one: whichever has the files."""
    if not os.path.isfile(file):  # a pipe has no folder
        return os.getcwd()
    bases = list(dict.fromkeys([os.path.realpath(os.path.dirname(file)), os.getcwd()]))
    for line in relative:
        found = {os.path.realpath(path): base for base in bases if os.path.exists(path := os.path.join(base, line))}
        if len(found) > 1:
            raise InputError(f"{line}, in {file}, could be {' or '.join(found)}. List absolute paths.")
        if found:
            return found.popitem()[1]
    return bases[0]


def find(images: Iterable[StrPath], store: Path, part: Part | None = None) -> Listing:
    finder = Finder(store, Listing(part))
    for given in images:
        finder.add(os.fspath(given))
    return finder.finish()
