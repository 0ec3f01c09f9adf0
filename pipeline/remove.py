"""`remove` as users meet it: the store's own, with a look at what the crawl's files hold now."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs import formats
from pipeline.inputs.find import find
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
    return store_removal.remove(images, store, dry_run=dry_run, crawl=CrawlOnDisk(FeatureStore(store)))


class CrawlOnDisk(Crawl):
    """Reads and hashes files as `extract` would, skipping those that the catalog has seen as they are."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self.unread: set[str] = set()

    def locate(self, reference: str) -> str | None:
        path = os.path.expanduser(unescape(reference))
        if "://" in path or not (file := _local_file(path)):
            return None
        return full_path(location(os.path.dirname(file) or "."), escape(os.path.basename(file) + path[len(file) :]))

    def contents(self, paths: Collection[str]) -> Contents:
        names = {name for path in paths if (name := _file_of(path))}
        urls = {name for name in names if "://" in name}
        files = [file for name in names - urls if (file := self._local(name))]
        with ThreadPoolExecutor(16) as pool:
            for listings in pool.map(self._list, urls):
                files += [file for file in _files(listings) if full_path(file.source, file.path) in urls]
        return {path: key for path, key in self._hash(files).items() if path in paths}

    def search(self, references: Collection[str], in_any_archive: bool) -> Contents:
        if not references:
            return {}
        parts = pa.array(list({part for text in references for part in text.split("/")}), pa.large_string())
        found: Contents = {}
        for source in self._store.sources():
            listings = self._list(source) if source != "/" else {}  # a list of paths from all over has that source
            for name, listing in listings.items():
                wanted = pc.is_in(pc.replace_substring_regex(listing["path"], r"(?s).*/", ""), parts)
                if in_any_archive:
                    wanted = pc.or_(wanted, pc.match_substring_regex(listing["path"], formats.ARCHIVE_NAME))
                found |= self._hash(_files({name: listing.filter(wanted)}))
        return found

    def beside(self, paths: Collection[str]) -> Contents:
        found: Contents = {}
        for folder in {posixpath.dirname(_file_of(path) or path) for path in paths} - {"/"}:
            for source, listing in self._list(folder).items():
                listing = listing.filter(pc.invert(pc.match_substring(listing["path"], "/")))
                names = catalog.full_paths(pa.chunked_array([pa.repeat(source, len(listing))]), listing["path"])
                listing = listing.filter(self._is_news(names, listing["stamp"]))
                real = self._hash(_files({source: listing}), report=False)
                found |= {folder + path.removeprefix(source): key for path, key in real.items()}  # it may be a link
        return found

    def _list(self, place: str) -> dict[str, pa.Table]:
        """A listing of a folder or a URL. A crawl that has gone must not stand in the way of a deletion request."""
        try:
            return find([unescape(place)], self._store.root) if "://" in place or os.path.isdir(unescape(place)) else {}
        except InputError:
            return {}
        except Pool5Error:
            self.unread.add(place)
            return {}

    def _local(self, name: str) -> File | None:
        try:
            info = os.stat(unescape(name))
        except OSError:
            return None
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        return File(os.path.dirname(name), os.path.basename(name), info.st_size, info.st_mtime_ns // 1000, stamp)

    @cached_property
    def _seen(self) -> pa.Table:
        return self._store.catalog(["source", "path", "archive", "stamp", "retry"])

    def _is_news(self, names: pa.ChunkedArray, stamps: pa.ChunkedArray) -> pa.ChunkedArray:
        """Which files, given by full path, the catalog has not seen whole with these stamps."""
        rows = self._seen.filter(pc.is_in(self._seen["stamp"], stamps.combine_chunks()))
        seen = _versions(catalog.full_paths(rows["source"], catalog.file_column(rows)), rows["stamp"])
        versions = _versions(names, stamps)
        unfinished = pc.is_in(versions, seen.filter(rows["retry"]).combine_chunks())
        return pc.or_(unfinished, pc.invert(pc.is_in(versions, seen.combine_chunks())))

    def _hash(self, files: list[File], report: bool = True) -> Contents:
        """The pictures in those of the files that are news. With `report`, unreadable ones are noted."""
        if not files:
            return {}
        names = pa.chunked_array([[full_path(file.source, file.path) for file in files]])
        is_news = self._is_news(names, pa.chunked_array([[file.stamp for file in files]], pa.int64()))
        files = [file for file, news in zip(files, is_news.to_pylist(), strict=True) if news]
        found: Contents = {}
        for start in range(0, len(files), FILES_AT_ONCE):
            for item in read(files[start : start + FILES_AT_ONCE]):
                if item.content_hash:
                    found[full_path(item.file.source, item.path)] = item.content_hash
                elif item.retry and report:
                    self.unread.add(full_path(item.file.source, item.path))
        return found


def _versions(names: pa.ChunkedArray, stamps: pa.ChunkedArray) -> pa.ChunkedArray:
    return catalog.full_paths(stamps.cast(pa.string()), names)


def _files(listings: dict[str, pa.Table]) -> list[File]:
    return [
        File(source=source, **{name: value for name, value in row.items() if name in File._fields})
        for source, listing in listings.items()
        for row in listing.to_pylist()
    ]


def _local_file(path: str) -> str | None:
    """The file that a path is, or that it is a member of."""
    while path and not os.path.exists(path):
        path = os.path.dirname(path)
    return path if os.path.isfile(path) else None


def _file_of(path: str) -> str | None:
    """The same for a full path or URL in the catalog's spelling."""
    if "://" not in path:
        file = _local_file(unescape(path))
        return file and escape(file)
    parts = path.split("/")
    ends = [end for end, part in enumerate(parts, 1) if end > 3 and re.search(formats.ARCHIVE_NAME, part)]
    return "/".join(parts[: min(ends, default=len(parts))])
