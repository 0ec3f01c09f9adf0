"""How a rerun decides which files to skip, without opening any.

A file's stamp is one number made from its size, modification time and change time (`items.stamp_of`). Each catalog row
keeps the stamp that its file had when it was read. A file is skipped if the catalog has rows with its present stamp,
and `_must_read` finds nothing that those rows lack.

Only the rows of the listed files are looked up, so a long history does not slow a run down.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import items, pooling
from pipeline.inputs import listing, metadata
from stores import FeatureStore, catalog
from stores.catalog import history

# An older reader may have got these files wrong without setting them aside.
MISREAD_NAME = r"(?i)\.(parquet|arrow|tgz|tar\.(gz|bz2|xz)|np[yz]|h5)$"
MISJUDGED_FORMATS = ["TIFF", "HEIF", "AVIF", "WEBP", "BMP", "PPM", "JPEG2000"]  # camera RAW, HDR or zeros passed
STATUSES = [catalog.STORED, catalog.SET_ASIDE, catalog.IGNORED]
CATALOG_COLUMNS = ["stamp", "status", "retry", "content_hash", "format", "metadata_stamp"]
# The kinds of catalog row that `_row_kinds` tells apart. Each feature set adds one more, "missing from NAME".
ROW_KINDS = ["any", *STATUSES, "retry", "archive member", "misjudged format", "other fields"]


@dataclass(frozen=True)
class FilesToRead:
    """The files to read from one batch of the listing, and what the catalog says about the batch."""

    to_read: pa.Table  # with the listing's columns, and `fresh` and `was_stored` as in `items.File`
    unchanged: dict[str, int]  # the skipped files' rows, by status
    missing_rows: dict[str, int]  # by feature set, how many stored pictures it lacks
    retried: list[str]  # the full paths of the files that have a row marked for retry
    outer_sources: dict[str, str]  # for a source in the catalog, the parent folder that this run lists it under


@dataclass(frozen=True)
class KnownFiles:
    """What the catalog has for a batch of listed files. Each array has one value for each file."""

    rows: dict[str, np.ndarray]  # by kind (see ROW_KINDS), how many rows have the file's present stamp
    read_by_older_reader: np.ndarray
    was_stored: np.ndarray  # under any stamp
    had_retry: np.ndarray  # under any stamp
    outer_sources: dict[str, str]

    def has(self, kind: str) -> np.ndarray:
        return self.rows[kind] > 0


def select_all(files: pa.Table) -> FilesToRead:
    """The selection when there is no store yet."""
    files = files.append_column("fresh", pa.repeat(True, len(files)))
    files = files.append_column("was_stored", pa.repeat(False, len(files)))
    return FilesToRead(to_read=files, unchanged={}, missing_rows={}, retried=[], outer_sources={})


def select_files(store: FeatureStore, files: pa.Table, sets: list[str], fields: Sequence[str]) -> FilesToRead:
    """Decide which files of one batch to read, for a run that wants these feature sets and metadata fields."""
    known = _look_up(store, files, sets, fields)
    must_read = _must_read(files, known, sets, fields)
    files = files.append_column("fresh", pa.array(~known.has("any")))
    files = files.append_column("was_stored", pa.array(known.was_stored))
    return FilesToRead(
        to_read=files.filter(must_read),
        unchanged={status: int(known.rows[status][~must_read].sum()) for status in STATUSES},
        missing_rows={name: int(known.rows[f"missing from {name}"].sum()) for name in sets},
        retried=files["file"].filter(known.had_retry).to_pylist(),
        outer_sources=known.outer_sources,
    )


def _must_read(files: pa.Table, known: KnownFiles, sets: list[str], fields: Sequence[str]) -> np.ndarray:
    """Every reason to read a file. A file with none of them is skipped."""
    # 1. It is new or has changed, so no row has its present stamp.
    must_read = ~known.has("any")
    if must_read.all():
        return must_read

    # 2. Its last read failed in a way that may pass, such as an I/O error.
    must_read |= known.has("retry")

    # 3. A feature set lacks one of its pictures, because the set is new or a shard was lost.
    for name in sets:
        must_read |= known.has(f"missing from {name}")

    # 4. It can hold metadata, and `--metadata` has added a field since it was read.
    is_sidecar = name_matches(files, metadata.sidecar_pattern(fields))
    has_sidecars = _any_in_group(files, is_sidecar) & _any_in_group(files, ~is_sidecar)
    must_read |= known.has("other fields") & (known.has("archive member") | has_sidecars)

    # 5. An older pool5 read it, and today's may give another result.
    if known.read_by_older_reader.any():
        may_differ = known.has(catalog.SET_ASIDE) | known.has("misjudged format") | name_matches(files, MISREAD_NAME)
        must_read |= known.read_by_older_reader & may_differ

    # 6. A picture and its sidecars are always read together.
    return must_read | (has_sidecars & _any_in_group(files, must_read))


def name_matches(files: pa.Table, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(files["path"], pattern).to_numpy()


def _any_in_group(files: pa.Table, mask: np.ndarray) -> np.ndarray:
    """For each file, whether the mask holds for any file of its group. A group is a picture with its sidecars."""
    if not mask.any():
        return mask
    group_numbers = listing.starts(files["group"]).cumsum() - 1
    matches_in_group = np.bincount(group_numbers, weights=mask)
    return matches_in_group[group_numbers] > 0


def _look_up(store: FeatureStore, files: pa.Table, sets: list[str], fields: Sequence[str]) -> KnownFiles:
    """Count each file's catalog rows. An archive has a row for each member.

    A stamp has READER_VERSION added to it. So an unchanged file's stamp, less its row's, is the row's age: 0 if today's
    reader wrote the row, 1 if the reader before did, and so on. Any other difference means that the file has changed.
    """
    shape = (items.READER_VERSION + 1, len(files))  # by age, then by file
    all_kinds = ROW_KINDS + [f"missing from {name}" for name in sets]
    counts = {kind: np.zeros(shape, np.int64) for kind in all_kinds}
    was_stored = np.zeros(len(files), bool)
    had_retry = np.zeros(len(files), bool)
    outer_sources: dict[str, str] = {}

    for rows in store.current_catalog().of_files(files["file"], CATALOG_COLUMNS):
        file_numbers = pc.index_in(catalog.full_files(rows), files["file"].combine_chunks()).to_numpy()
        kinds = _row_kinds(store, rows, sets, fields)
        was_stored[file_numbers[kinds[catalog.STORED]]] = True
        had_retry[file_numbers[kinds["retry"]]] = True
        outer_sources |= _outer_sources(rows["source"], files["source"].take(file_numbers))

        ages = pc.subtract(files["stamp"].take(file_numbers), rows["stamp"]).fill_null(-1).to_numpy()
        is_unchanged = (ages >= 0) & (ages <= items.READER_VERSION)
        for kind, is_of_kind in kinds.items():
            counted = is_unchanged & is_of_kind
            cells = np.ravel_multi_index((ages[counted], file_numbers[counted]), shape)
            np.add.at(counts[kind].reshape(-1), cells, 1)

    # Where several readers have read a file, only the rows of the latest count.
    latest_age = np.argmax(counts["any"] > 0, axis=0)
    each_file = np.arange(len(files))
    latest_rows = {kind: by_age[latest_age, each_file] for kind, by_age in counts.items()}
    return KnownFiles(latest_rows, latest_age > 0, was_stored, had_retry, outer_sources)


def _row_kinds(store: FeatureStore, rows: pa.Table, sets: list[str], fields: Sequence[str]) -> dict[str, np.ndarray]:
    """For each kind of row that bears on the decision, which of these rows are of that kind."""
    kinds = {status: pc.equal(rows["status"], status).to_numpy() for status in STATUSES}
    kinds["any"] = np.ones(len(rows), bool)
    kinds["retry"] = rows["retry"].fill_null(False).to_numpy()
    kinds["archive member"] = pc.is_valid(rows["archive"]).to_numpy()
    kinds["misjudged format"] = pc.is_in(rows["format"], pa.array(MISJUDGED_FORMATS)).to_numpy()
    kinds["other fields"] = pc.not_equal(rows["metadata_stamp"], metadata.stamp(fields)).fill_null(True).to_numpy()

    is_stored = kinds[catalog.STORED]
    hashes = rows["content_hash"].filter(is_stored)
    for name in sets:  # the shards are asked, and not the catalog, so that lost features are computed again
        is_missing = np.zeros(len(rows), bool)
        is_missing[is_stored] = ~pooling.has_or_can_fill(store, name, hashes)
        kinds[f"missing from {name}"] = is_missing
    return kinds


def _outer_sources(in_catalog: pa.ChunkedArray, as_listed: pa.ChunkedArray) -> dict[str, str]:
    """Given two sources for each row, the catalog's sources that this run lists under a parent folder."""
    is_listed_by_parent = history.is_outer_source(as_listed, in_catalog) & pc.not_equal(in_catalog, "/").to_numpy()
    if not is_listed_by_parent.any():
        return {}
    pairs = pa.table({"inner": in_catalog, "outer": as_listed}).filter(is_listed_by_parent)
    distinct_pairs = pairs.group_by(["inner", "outer"]).aggregate([])
    return {pair["inner"]: pair["outer"] for pair in distinct_pairs.to_pylist()}
