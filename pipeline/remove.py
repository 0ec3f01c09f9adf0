"""The `remove` command. `stores.upkeep.remove` erases the images, and this shows it the crawl as it is now."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.duplicates.scan import near_duplicates
from pipeline.inputs import formats
from pipeline.inputs.find import find
from pipeline.inputs.listing import SCHEMA
from pipeline.inputs.read import read
from pipeline.items import File, stamp_of
from stores import FeatureStore, catalog
from stores.errors import InputError, Pool5Error
from stores.files import StrPath
from stores.lists import read_list
from stores.names import escape, full_path, unescape
from stores.references import location
from stores.upkeep import remove as store_removal
from stores.upkeep.targets import Contents, Crawl

FILES_AT_ONCE = 64  # remote files are fetched together, and held in memory
LISTING_THREADS = 16
URL_PARTS_BEFORE_KEY = 3  # "s3:", "" and the bucket


def remove(
    images: StrPath | Iterable[StrPath] = (),
    store: StrPath = "store",
    *,
    from_file: StrPath | None = None,
    dry_run: bool = False,
) -> store_removal.Removal:
    """Erase images from a store for good. The options are those of `pool5 remove`."""
    images = [images] if isinstance(images, str | os.PathLike) else list(images)
    if from_file is not None:
        images += read_list(from_file)
    crawl = CrawlOnDisk(FeatureStore(store))
    return store_removal.remove(images, store, dry_run=dry_run, crawl=crawl, find_near=near_duplicates)


class CrawlOnDisk(Crawl):
    """Reads and hashes the crawl's files as `extract` would, but only those that are new or have changed."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self.unread: set[str] = set()

    def locate(self, reference: str) -> str | None:
        path = os.path.expanduser(unescape(reference))
        file = None if "://" in path else _local_file_holding(path)
        if not file:
            return None
        member = path[len(file) :]  # empty unless the file is an archive
        folder = location(os.path.dirname(file) or ".")
        return full_path(folder, escape(os.path.basename(file) + member))

    def contents(self, paths: Collection[str]) -> Contents:
        names = {name for name in map(_file_holding, paths) if name}
        urls = {name for name in names if "://" in name}
        local_files = [file for file in map(_stat, names - urls) if file]
        found = self._hash_changed(local_files + self._remote_files(urls))
        return {path: content_hash for path, content_hash in found.items() if path in paths}

    def search(self, references: Collection[str], in_any_archive: bool) -> Contents:
        if not references:
            return {}
        wanted_names = pa.array(list({name for text in references for name in text.split("/")}), pa.string())
        found: Contents = {}
        for source in self._store.sources():
            if source == "/":  # the source of a list of paths from all over
                continue
            for files in self._list(source):
                file_names = pc.replace_substring_regex(files["path"], r"(?s).*/", "")
                is_wanted = pc.is_in(file_names, wanted_names)
                if in_any_archive:
                    is_wanted = pc.or_(is_wanted, pc.match_substring_regex(files["path"], formats.ARCHIVE_NAME))
                found |= self._hash_changed(_as_files(files.filter(is_wanted)))
        return found

    def beside(self, paths: Collection[str]) -> Contents:
        folders = {posixpath.dirname(_file_holding(path) or path) for path in paths}
        found: Contents = {}
        for folder in folders - {"/"}:
            for files in self._list(folder):
                real_folder = files["source"][0].as_py()  # it differs if the folder is a link
                is_in_subfolder = pc.match_substring(files["path"], "/")
                neighbours = _as_files(files.filter(pc.invert(is_in_subfolder)))
                for path, content_hash in self._hash_changed(neighbours, note_unread=False).items():
                    found[folder + path.removeprefix(real_folder)] = content_hash
        return found

    def _list(self, place: str) -> Iterable[pa.Table]:
        """List a folder or a URL. A crawl that has gone must not stand in the way of a deletion request."""
        if "://" not in place and not os.path.isdir(unescape(place)):
            return ()
        try:
            return find([unescape(place)], self._store.root)
        except InputError:
            return ()
        except Pool5Error:
            self.unread.add(place)
            return ()

    def _remote_files(self, urls: set[str]) -> list[File]:
        def list_one(url: str) -> list[File]:
            return [file for batch in self._list(url) for file in _as_files(batch)]

        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            listed = chain.from_iterable(pool.map(list_one, urls))
            return [file for file in listed if full_path(file.source, file.path) in urls]

    def _hash_changed(self, files: list[File], note_unread: bool = True) -> Contents:
        """The pictures in those of the files that are new or have changed."""
        changed = self._changed(files) if files else []
        found: Contents = {}
        for start in range(0, len(changed), FILES_AT_ONCE):
            for item in read(changed[start : start + FILES_AT_ONCE]):
                path = full_path(item.file.source, item.path)
                if item.content_hash:
                    found[path] = item.content_hash
                elif item.retry and note_unread:
                    self.unread.add(path)
        return found

    def _changed(self, files: list[File]) -> list[File]:
        """The files that have no catalog rows with their present stamp, or that have one marked for retry."""
        names = [full_path(file.source, file.path) for file in files]
        seen: set[tuple[str, int]] = set()  # (full path, stamp)
        to_retry: set[tuple[str, int]] = set()
        for rows in self._store.current_catalog().of_files(pa.array(names, pa.string()), ["stamp", "retry"]):
            versions = list(zip(catalog.full_files(rows).to_pylist(), rows["stamp"].to_pylist(), strict=True))
            seen.update(versions)
            to_retry.update(compress(versions, rows["retry"].to_pylist()))
        fully_read = seen - to_retry
        return [file for name, file in zip(names, files, strict=True) if (name, file.stamp) not in fully_read]


def _stat(name: str) -> File | None:
    """A local file as a listing would give it, or None if it is not there."""
    try:
        info = os.stat(unescape(name))
    except OSError:
        return None
    stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    return File(os.path.dirname(name), os.path.basename(name), info.st_size, info.st_mtime_ns // 1000, stamp)


def _as_files(listing: pa.Table) -> list[File]:
    return [File(**row) for row in listing.select(SCHEMA.names).to_pylist()]


def _local_file_holding(path: str) -> str | None:
    """The file at this path, or the archive that the path is a member of."""
    while path and not os.path.exists(path):
        path = os.path.dirname(path)
    return path if os.path.isfile(path) else None


def _file_holding(path: str) -> str | None:
    """The file or archive for a full path or a URL. Both are escaped, as in the catalog."""
    if "://" not in path:
        file = _local_file_holding(unescape(path))
        return escape(file) if file else None
    parts = path.split("/")
    for position in range(URL_PARTS_BEFORE_KEY, len(parts)):
        if re.search(formats.ARCHIVE_NAME, parts[position]):
            return "/".join(parts[: position + 1])
    return path
