"""`remove` as users meet it: the store's own, with a look at what the crawl's files hold now."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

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
            for listing in pool.map(lambda url: list(self._list(url)), urls):
                files += [file for batch in listing for file in _files(batch) if full_path(*file[:2]) in urls]
        return {path: key for path, key in self._hash(files).items() if path in paths}

    def search(self, references: Collection[str], in_any_archive: bool) -> Contents:
        if not references:
            return {}
        parts = pa.array(list({part for text in references for part in text.split("/")}), pa.string())
        found: Contents = {}
        for source in self._store.sources():
            for files in self._list(source) if source != "/" else ():  # a list of paths from all over has that source
                wanted = pc.is_in(pc.replace_substring_regex(files["path"], r"(?s).*/", ""), parts)
                if in_any_archive:
                    wanted = pc.or_(wanted, pc.match_substring_regex(files["path"], formats.ARCHIVE_NAME))
                found |= self._hash(_files(files.filter(wanted)))
        return found

    def beside(self, paths: Collection[str]) -> Contents:
        found: Contents = {}
        for folder in {posixpath.dirname(_file_of(path) or path) for path in paths} - {"/"}:
            for files in self._list(folder):
                source = files["source"][0].as_py()
                real = self._hash(_files(files.filter(pc.invert(pc.match_substring(files["path"], "/")))), report=False)
                found |= {folder + path.removeprefix(source): key for path, key in real.items()}  # it may be a link
        return found

    def _list(self, place: str) -> Iterable[pa.Table]:
        """A listing of a folder or a URL. A crawl that has gone must not stand in the way of a deletion request."""
        try:
            return find([unescape(place)], self._store.root) if "://" in place or os.path.isdir(unescape(place)) else ()
        except InputError:
            return ()
        except Pool5Error:
            self.unread.add(place)
            return ()

    def _local(self, name: str) -> File | None:
        try:
            info = os.stat(unescape(name))
        except OSError:
            return None
        stamp = stamp_of(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        return File(os.path.dirname(name), os.path.basename(name), info.st_size, info.st_mtime_ns // 1000, stamp)

    def _news(self, files: list[File]) -> list[File]:
        """Those that the catalog has not seen whole with these stamps."""
        names = [full_path(file.source, file.path) for file in files]
        seen, unfinished = set[tuple](), set[tuple]()
        for rows in self._store.current_catalog().of_files(pa.array(names, pa.string()), ["stamp", "retry"]):
            versions = list(zip(catalog.full_files(rows).to_pylist(), rows["stamp"].to_pylist(), strict=True))
            seen.update(versions)
            unfinished.update(compress(versions, rows["retry"].to_pylist()))
        seen -= unfinished
        return [file for name, file in zip(names, files, strict=True) if (name, file.stamp) not in seen]

    def _hash(self, files: list[File], report: bool = True) -> Contents:
        """The pictures in those of the files that are news. With `report`, unreadable ones are noted."""
        files = self._news(files) if files else []
        found: Contents = {}
        for start in range(0, len(files), FILES_AT_ONCE):
            for item in read(files[start : start + FILES_AT_ONCE]):
                if item.content_hash:
                    found[full_path(item.file.source, item.path)] = item.content_hash
                elif item.retry and report:
                    self.unread.add(full_path(item.file.source, item.path))
        return found


def _files(listing: pa.Table) -> list[File]:
    return [File(**row) for row in listing.select(SCHEMA.names).to_pylist()]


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
