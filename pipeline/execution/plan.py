"""Which files a run must read: the listing, less what the catalog shows to be done.

Each batch of the listing is joined to the catalog's rows for those files alone, so the history costs nothing.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import items, pooling
from pipeline.inputs import formats, listing, metadata
from pipeline.inputs.spool import Spool
from pipeline.items import Task
from stores import FeatureStore, catalog
from stores.catalog import history
from stores.names import unescape

TASK_IMAGES = 512
TASK_FILES = 8192
TASK_BYTES = 256 << 20
ARCHIVED_IMAGE_BYTES = 100_000  # a guess, for estimates only
# Files whose rows an earlier reader may have got wrong without setting any aside.
MISREAD_NAME = r"(?i)\.(parquet|arrow|tgz|tar\.(gz|bz2|xz)|np[yz]|h5)$"
MISJUDGED_FORMATS = ["TIFF", "HEIF", "AVIF", "WEBP", "BMP", "PPM", "JPEG2000"]  # camera RAW, HDR or zeros passed
STATUSES = [catalog.STORED, catalog.SET_ASIDE, catalog.IGNORED]
ROW_COLUMNS = ["stamp", "status", "retry", "content_hash", "format", "metadata_stamp"]
VERSION = ["file", "row_stamp", "row_source"]  # the rows that one reading of a file gave


@dataclass
class Plan:
    """The files to read, and what is known without reading any."""

    fields: tuple[str, ...] = ()  # of the crawl's metadata, beyond the standard ones
    todo: Spool = field(default_factory=Spool)  # batches of the listing, with `fresh`, `was_stored` and `images`
    files: int = 0
    size: int = 0  # in bytes
    images: int = 0  # an estimate
    has_archives: bool = False
    rows: Counter[str] = field(default_factory=Counter)  # an estimate of what each set will gain
    unchanged: Counter[str] = field(default_factory=Counter)  # catalog rows, by status
    retried: set[str] = field(default_factory=set)  # listed files that have a row to retry
    outer_sources: dict[str, str] = field(default_factory=dict)  # for each source that this run names by a parent

    def add(self, files: pa.Table) -> None:
        self.todo.append(files)
        self.files += len(files)
        self.size += int(files["size"].to_numpy().sum())
        self.images += int(files["images"].to_numpy().sum())
        self.has_archives |= pc.any(_named(files, formats.ARCHIVE_NAME)).as_py()

    def tasks(self, images_each: int = TASK_IMAGES) -> Iterator[Task]:
        """A picture and its sidecars are in the same task."""
        numbers = count()
        for files in self.todo:
            starts = np.append(np.flatnonzero(listing.starts(files["group"])), len(files))
            images, size = (np.append(0, np.cumsum(files[name].to_numpy()))[starts] for name in ("images", "size"))
            first = 0  # group
            while first < len(starts) - 1:
                too_far = min(
                    np.searchsorted(images, images[first] + images_each, "right"),
                    np.searchsorted(size, size[first] + TASK_BYTES, "right"),
                    np.searchsorted(starts, starts[first] + TASK_FILES, "right"),
                )
                end = max(int(too_far) - 1, first + 1)
                yield Task.of(next(numbers), files[starts[first] : starts[end]], self.fields)
                first = end


def _named(table: pa.Table, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(table["path"], pattern)


def plan(store: FeatureStore | None, batches: Iterable[pa.Table], sets: list[str], fields: Sequence[str]) -> Plan:
    """`store` is None when there is none yet."""
    result = Plan(tuple(fields))
    for files in batches:
        versions = _known_versions(store, files, sets, metadata.stamp(fields))
        if len(versions):
            files = _decide(_with_versions(files, versions, result), sets, result)
        else:
            files = files.append_column("fresh", pa.repeat(True, len(files)))
            files = files.append_column("was_stored", pa.repeat(False, len(files)))
        if len(files):
            images = _likely_images(files)
            result.add(files.select([*Task.COLUMNS, "file", "group"]).append_column("images", pa.array(images)))
            result.rows.update(dict.fromkeys(sets, int(images[files["fresh"].to_numpy()].sum())))
    return result


def _known_versions(store: FeatureStore | None, files: pa.Table, sets: list[str], metadata_stamp: int) -> pa.Table:
    """For each reading of a listed file that the catalog has, how many of its rows are of each kind."""
    batches = store.current_catalog().of_files(files["file"], ROW_COLUMNS) if store else ()
    sums = [_summed(_kinds(store, rows, sets, metadata_stamp)) for rows in batches if store and len(rows)]
    return _summed(pa.concat_tables(sums)) if len(sums) > 1 else sums[0] if sums else pa.table({})


def _kinds(store: FeatureStore, rows: pa.Table, sets: list[str], metadata_stamp: int) -> pa.Table:
    kinds = {status: pc.equal(rows["status"], status) for status in STATUSES}
    kinds["members"] = pc.is_valid(rows["archive"])
    kinds["to_retry"] = rows["retry"]
    kinds["doubtful"] = pc.or_(pc.is_in(rows["format"], pa.array(MISJUDGED_FORMATS)), kinds[catalog.SET_ASIDE])
    kinds["other_fields"] = pc.not_equal(rows["metadata_stamp"], metadata_stamp).fill_null(True)
    is_stored = kinds[catalog.STORED].to_numpy()
    hashes = rows["content_hash"].filter(is_stored)
    for name in sets:  # the shards themselves say what is there, so that lost features are computed again
        lacks = is_stored.copy()
        lacks[is_stored] = ~pooling.held_once_filled(store, name, hashes)
        kinds[f"lacking {name}"] = pa.array(lacks)
    version = dict(zip(VERSION, [catalog.full_files(rows), rows["stamp"], rows["source"]], strict=True))
    return pa.table(version | {name: flags.cast(pa.int64()) for name, flags in kinds.items()})


def _summed(table: pa.Table) -> pa.Table:
    counts = [name for name in table.schema.names if name not in VERSION]
    sums = table.group_by(VERSION).aggregate([(name, "sum") for name in counts])
    return sums.rename_columns({f"{name}_sum": name for name in counts})


def _with_versions(files: pa.Table, versions: pa.Table, result: Plan) -> pa.Table:
    """The listing, with the counts of the version that describes each file as it is now. A `fresh` file has none.

    A stamp counts the reader's version in, so `behind` tells how much older the reader was that wrote the rows.
    """
    versions = versions.join(files.select(["file", "source", "stamp"]), "file", join_type="inner")
    inner = versions.filter(history.takes_over(versions["source"], versions["row_source"]))
    for pair in (
        inner.filter(pc.field("row_source") != "/").group_by(["row_source", "source"]).aggregate([]).to_pylist()
    ):
        result.outer_sources[pair["row_source"]] = pair["source"]
    result.retried.update(versions.filter(pc.field("to_retry") > 0)["file"].to_pylist())
    once_stored = versions.filter(pc.field(catalog.STORED) > 0)["file"].combine_chunks()

    versions = versions.append_column("behind", pc.subtract(versions["stamp"], versions["row_stamp"]))
    current = versions.filter((pc.field("behind") >= 0) & (pc.field("behind") <= items.READER_VERSION)).sort_by(
        "behind"
    )
    current = current.take(pc.index_in(files["file"], current["file"].combine_chunks()))
    for name in current.drop_columns([*VERSION, "source", "stamp"]).schema.names:
        files = files.append_column(name, current[name].fill_null(0))
    files = files.append_column("fresh", pc.is_null(current["file"]))
    return files.append_column("was_stored", pc.is_in(files["file"], once_stored))


def _decide(files: pa.Table, sets: list[str], result: Plan) -> pa.Table:
    """The files to read. The others' rows are counted as unchanged."""

    def has(kind: str) -> np.ndarray:
        return files[kind].to_numpy() > 0

    groups = listing.starts(files["group"]).cumsum() - 1

    def in_group(mask: np.ndarray) -> np.ndarray:
        return np.bincount(groups, mask)[groups] > 0

    is_sidecar = _named(files, metadata.sidecar_pattern(result.fields)).to_numpy()
    is_described = in_group(is_sidecar) & in_group(~is_sidecar)
    lacks_features = np.any([has(f"lacking {name}") for name in sets], axis=0)
    lacks_metadata = has("other_fields") & (has("members") | is_described)
    may_be_misread = has("behind") & (has("doubtful") | _named(files, MISREAD_NAME).to_numpy())
    todo = has("fresh") | has("to_retry") | lacks_features | lacks_metadata | may_be_misread
    todo |= is_described & in_group(todo)

    result.unchanged.update({status: int(files[status].to_numpy()[~todo].sum()) for status in STATUSES})
    result.rows.update({name: int(files[f"lacking {name}"].to_numpy().sum()) for name in sets})
    return files.filter(todo)


def _likely_images(files: pa.Table) -> np.ndarray:
    other = pc.or_(_named(files, formats.SIDECAR_NAME), _named(files, formats.SYSTEM_NAME)).to_numpy()
    archived = files["size"].to_numpy() // ARCHIVED_IMAGE_BYTES + 1
    return np.where(_named(files, formats.ARCHIVE_NAME).to_numpy(), archived, ~other)


def is_past(full_path: str) -> bool:
    """Whether something that could not be read has since gone, or is a folder that now can be."""
    location = unescape(full_path)
    return "://" not in full_path and (
        not os.path.lexists(location) or (os.path.isdir(location) and os.access(location, os.R_OK))
    )
