"""From what `--images` names to a listing of files. Nothing is opened but folders and lists of paths."""

import glob
import os
import stat
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from pipeline.inputs import formats, patterns, remote, system_folders
from pipeline.items import stamp_of, unreadable
from stores import manifest
from stores.errors import InputError
from stores.files import StrPath
from stores.names import escape, full_path

SCHEMA = pa.schema(
    [
        ("path", pa.large_string()),
        ("size", pa.int64()),
        ("mtime", pa.int64()),
        ("stamp", pa.int64()),
        ("problem", pa.string()),
    ]
)


class Listing:
    """The files under one source, packed into Arrow as they come."""

    def __init__(self) -> None:
        self.rows: list[tuple] = []
        self._tables = [SCHEMA.empty_table()]

    def add(self, row: tuple) -> None:
        self.rows.append(row)
        if len(self.rows) == 65_536:
            self.table()

    def table(self) -> pa.Table:
        if self.rows:
            self._tables.append(pa.table([*zip(*self.rows, strict=True)], SCHEMA))
            self.rows = []
        return pa.concat_tables(self._tables)


class Finder:
    """Takes each `--images` in turn, then lists every file once."""

    def __init__(self, store: Path) -> None:
        self.listings: dict[str, Listing] = defaultdict(Listing)
        self._store = os.path.realpath(store)
        self._walked: set[str] = set()  # real paths of folders
        self._named: set[str] = set()  # files that were named one by one
        self._folders: list[tuple[str, str]] = []  # (source, path), walked before single files are added
        self._files: list[tuple[str, str]] = []
        self._asked_for: set[str] = set()  # full paths in system folders that `--images` spelled out

    def add(self, given: str) -> None:
        if "://" in given:
            rows = remote.listing(given)
            self._asked_for.update(system_folders.spelled_out(given, (full_path(base, row[0]) for base, row in rows)))
            return self._add_remote(rows)
        given = os.path.expanduser(given)
        if os.path.isdir(given):
            real = os.path.realpath(given)
            if (real + "/").startswith(self._store + "/"):
                raise InputError(f"{given} is the store, or is inside it. Give --store another folder.")
            self._folders.append((real, real))
            if system_folders.holds(real):
                self._asked_for.add(escape(real))
        elif _is_list(given):
            self._add_list(given)
        else:
            folder, names = _matches(given)
            source = os.path.realpath(folder)
            for name in names:
                self._add_under(source, name)
            for name in system_folders.spelled_out(given, names):
                self._asked_for.add(escape(os.path.normpath(os.path.join(source, name))))

    def _add_under(self, source: str, relative: str) -> None:
        path = os.path.normpath(os.path.join(source, relative))
        source = source if (path + "/").startswith(os.path.join(source, "")) else "/"
        (self._folders if os.path.isdir(path) else self._files).append((source, path))

    def _add_remote(self, rows: Iterable[tuple[str, tuple]]) -> None:
        for source, row in rows:
            if (name := f"{source}/{row[0]}") not in self._named:
                self._named.add(name)
                self.listings[source].add(row)

    def _add_list(self, file: str) -> None:
        with open(file, encoding="utf-8-sig", errors="surrogateescape") as stream:
            text = stream.read(formats.HEAD_BYTES)
            if "\0" not in text:  # an archive in a pipe is refused before it fills the memory
                text += stream.read()
        if "\0" in text:
            raise InputError(f"{file} is not a list of paths in UTF-8.")
        lines = [line.strip().strip('"') for line in text.split("\n")]
        lines = [line for line in lines if line and not line.startswith("# ")]
        base = _base_of_list(file, [line for line in lines if not os.path.isabs(line) and "://" not in line])
        for line in lines:
            if "://" not in line:
                self._add_under(base, line)
        self._add_remote(remote.objects([line for line in lines if "://" in line]))

    def finish(self) -> dict[str, pa.Table]:
        # Outer folders go first and links last, so that a file gets its plainest name and is listed once.
        pending = deque((source, path, False) for source, path in sorted(self._folders, key=lambda pair: pair[1]))
        while pending:
            source, path, is_link = pending.popleft()
            real = os.path.realpath(path)
            if real not in self._walked and not (is_link and (source + "/").startswith(os.path.join(real, ""))):
                pending += [(source, link, True) for link in sorted(self._walk(source, path, real))]
            elif is_link:
                self._note(source, path, "link to a folder: it is listed already, or would loop")
        for source, path in self._files:
            inside_store = path.startswith(self._store + "/")
            if path not in self._named and os.path.dirname(path) not in self._walked and not inside_store:
                self._named.add(path)
                self._add_file(self.listings[escape(source)], path[len(os.path.join(source, "")) :], path)
        tables = {source: table for source, listing in self.listings.items() if len(table := listing.table())}
        return {source: system_folders.mark(source, table, self._asked_for) for source, table in tables.items()}

    def _note(self, source: str, path: str, problem: str) -> None:
        self.listings[escape(source)].add((escape(os.path.relpath(path, source)), 0, 0, 0, problem))

    def _walk(self, source: str, top: str, real_top: str) -> list[str]:
        """List a folder's tree, and return the links to folders in it."""
        listing, cut = self.listings[escape(source)], len(os.path.join(source, ""))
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
                            self._add_file(listing, entry.path[cut:], entry.path)
            except OSError as error:
                if folder == source:
                    raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
                self._note(source, folder, str(unreadable(error)))
        return links

    @staticmethod
    def _add_file(listing: Listing, name: str, path: str) -> None:
        try:
            info = os.stat(path)
        except OSError as error:
            return listing.add((escape(name), 0, 0, 0, str(unreadable(error))))
        problem = None if stat.S_ISREG(info.st_mode) else "not a regular file"
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        listing.add((escape(name), info.st_size, info.st_mtime_ns // 1000, stamp, problem))


def _is_store(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, manifest.FILE)) and os.path.isdir(os.path.join(folder, "catalog"))


def _matches(given: str) -> tuple[str, list[str]]:
    """The folder that a file or a pattern starts from, and the paths that it names there."""
    if os.path.lexists(given):
        return os.path.dirname(given), [os.path.basename(given)]
    if not patterns.is_pattern(given):
        raise InputError(f"{given} does not exist. Check --images, and that its disk is mounted.")
    folder, choices = patterns.split(given, os.path.isdir)
    names = []
    for choice in choices:
        if os.path.lexists(folder + choice):
            names.append(choice)
        elif patterns.has_wildcard(choice):
            names += sorted(glob.glob(choice.lstrip("/"), root_dir=folder or ".", recursive=True))
        else:
            raise InputError(f"{folder}{choice} does not exist, and {given} names it.")
    if not names:
        raise InputError(f"No file matches {given}.")
    return folder, names


def _is_list(path: str) -> bool:
    if Path(path).suffix.lower() not in ("", ".txt", ".lst", ".list"):
        return False
    if not os.path.isfile(path):
        return os.path.exists(path) and Path(path).is_fifo()  # such as <(ls), which can be read only once
    with open(path, "rb") as file:
        head = file.read(formats.HEAD_BYTES)
    return not (formats.image_format(head) or formats.archive_format(head, path))


def _base_of_list(file: str, relative: list[str]) -> str:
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


def find(images: Iterable[StrPath], store: Path) -> dict[str, pa.Table]:
    """A listing for each source."""
    finder = Finder(store)
    for given in images:
        finder.add(os.fspath(given))
    return finder.finish()
