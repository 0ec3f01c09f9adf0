"""`export`: writes a Parquet row for each stored file, with its metadata, vectors and tags."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals, runs
from stores.catalog import metadata
from stores.catalog.parts import Part
from stores.catalog.reader import Catalog
from stores.errors import InputError, Pool5Error
from stores.files import StrPath, human_bytes
from stores.keys import as_keys
from stores.names import printable, split_names
from stores.selection import Selection
from stores.sets import ArraySet, TagSet
from stores.store import FeatureStore
from stores.upkeep.dates import moment
from stores.upkeep.export_target import Target

COLUMNS = ["source", "path", "content_hash", "run", "key", "url", "caption"]
TAG = pa.struct([("label", pa.string()), ("score", pa.float32()), ("mid", pa.string())])
VECTOR = pa.list_(pa.float32())
GROUP_BYTES = 32 << 20  # of vectors, in one row group
GROUP_ROWS = 32_768
MAP_VALUES_AT_ONCE = 2 << 20  # that are converted to float32 together


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    rows: int
    files: list[str]
    bytes: int
    lacking: dict[str, int]  # by feature set, the rows that have a null there
    run: str | None = None

    def __str__(self) -> str:
        where = self.files[0] if len(self.files) == 1 else f"{len(self.files):,} files from {self.files[0]} on"
        of_run = f" of run {self.run}" if self.run else ""
        lines = [f"Wrote {self.rows:,} rows{of_run} ({human_bytes(self.bytes)}) to {printable(where)}."]
        if not self.rows:
            lines.append("No stored file was new then, as after a rerun. `pool5 status` lists the earlier runs.")
        lines += [
            f"{count:,} rows have no {name}. `pool5 extract` on their crawl adds it."
            for name, count in self.lacking.items()
        ]
        return "\n".join(lines)


def export(
    out: StrPath,
    store: StrPath = "store",
    features: str | Iterable[str] | None = None,
    *,
    run: str | None = None,
    since: str | date | None = None,
) -> Exported:
    """Write a store's stored files as Parquet. The options are those of `pool5 export`."""
    reader = FeatureStore(store)
    names = list(reader.recipes) if features is None else split_names(features, str.lower)
    for name in names:
        reader.feature_set(name)  # fails for one that the store lacks
    run_id = None
    run_ids = None  # whose rows are exported; a merge brings the rows of other runs
    start = None
    labels = []  # for the names of the files
    if run is not None:
        record = _finished_run(reader, run)
        run_id = record.id
        run_ids = {record.id, *record.merged}
        labels.append(f"run-{run_id}")
    if since is not None:
        start = moment(since, "--since")
        labels.append(f"since-{start:%Y%m%dT%H%M%S}")
    target = Target(out, "-".join(labels) or "all", reader.root)

    def write(snapshot: Catalog) -> Exported:
        rows = ExportRows(reader, snapshot, names, run_ids, start)
        written = target.write(rows.schema, rows.row_groups())
        lacking = {name: count for name, count in rows.lacking.items() if count}
        return Exported(written.rows, written.files, written.bytes, lacking, run_id)

    return reader.current_catalog().retrying(write)


def _finished_run(store: FeatureStore, wanted: str) -> runs.Run:
    """The run with this id, or the latest for `last`."""
    records = store.run_records()
    found = records[-1:] if wanted.lower() == "last" else [run for run in records if run.id == wanted]
    if not found:
        raise InputError(f"The store {store.root} has no run {wanted!r}. `pool5 status` lists its runs.")
    run = found[0]
    if run.outcome == runs.UNFINISHED:
        raise Pool5Error(
            f"The run {run.id} is under way or was interrupted, so its export would not be whole. Let it end, or "
            f"run the same `pool5 {run.command}` again. `--since {run.started}` gives what it has so far."
        )
    return run


class ExportRows:
    """Makes the rows of one export, a row group at a time, and counts in `lacking` those with no features."""

    def __init__(
        self, store: FeatureStore, snapshot: Catalog, names: list[str], run_ids: set[str] | None, since: datetime | None
    ) -> None:
        if taken := set(names) & set(COLUMNS):
            raise InputError(
                f"The feature set {taken.pop()} is named as another column is. Leave it out of --features."
            )
        self._root = store.root
        self._catalog = snapshot
        self._run_ids = run_ids
        self._since = since
        self._sets = {name: store.feature_set(name) for name in names}
        self._arrays = {name: found for name, found in self._sets.items() if isinstance(found, ArraySet)}
        self._metadata_fields = snapshot.metadata_fields
        self.lacking = dict.fromkeys(names, 0)

        columns = [catalog.SCHEMA.field(name) for name in COLUMNS]
        for field, kind in self._metadata_fields.items():
            columns.append(pa.field(metadata.column_name(field, store.recipes), metadata.TYPES[kind]))
        columns += [pa.field(name, VECTOR if name in self._arrays else pa.list_(TAG)) for name in names]
        self.schema = pa.schema(columns)

        row_bytes = sum(arrays.shape[-1] for arrays in self._arrays.values()) * VECTOR.value_type.byte_width
        self._group_rows = max(1, min(GROUP_ROWS, GROUP_BYTES // (row_bytes + 1)))

    def row_groups(self) -> Iterator[pa.Table]:
        parts = [name for name, part in self._catalog.parts.items() if self._may_have_chosen_rows(part)]
        for batch in self._catalog.batches(parts):
            yield from self._with_features(self._chosen_rows(batch))

    def _may_have_chosen_rows(self, part: Part) -> bool:
        is_of_run = self._run_ids is None or not self._run_ids.isdisjoint(part.runs)
        is_recent = self._since is None or part.newest >= self._since.timestamp()
        return is_of_run and is_recent

    def _chosen_rows(self, parts: list[str]) -> pa.Table:
        rows = self._catalog.table([*COLUMNS, "metadata", "status", "first_seen", "features"], parts)
        wanted = pc.field("status") == catalog.STORED
        if self._run_ids is not None:
            wanted &= pc.field("run").isin(list(self._run_ids))
        if self._since is not None:
            wanted &= pc.field("first_seen") >= pa.scalar(self._since, catalog.TIME)
        rows = rows.filter(wanted)
        is_removed = removals.among(rows["content_hash"], removals.read(self._root))  # after an interrupted `remove`
        return rows.filter(~is_removed)

    def _with_features(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the row groups of these catalog rows. Their keys are looked up together, which is cheaper."""
        keys = as_keys(rows["content_hash"])
        has_row = {name: self._has_row(name, rows["features"], keys) for name in self._sets}
        selections = {
            name: arrays.select(keys, blank=~has_row[name], mapped=False) for name, arrays in self._arrays.items()
        }
        for start in range(0, len(rows), self._group_rows):
            group = rows[start : start + self._group_rows]
            places = np.arange(start, start + len(group))
            columns = group.select(COLUMNS).columns
            columns += metadata.expand(group["metadata"], self._metadata_fields).values()
            for name, feature_set in self._sets.items():
                is_present = has_row[name][places]
                if isinstance(feature_set, TagSet):
                    values = _tags(feature_set.table(keys[places[is_present]]))
                else:
                    values = _vectors(selections[name], places[is_present])
                columns.append(_with_nulls(values, is_present))
            yield pa.table(columns, self.schema)

    def _has_row(self, name: str, features: pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
        """Which keys a set has. The catalog's word is taken for it, so that a lost shard is an error and not a null."""
        has_row = catalog.promises(features, name if name in self._arrays else manifest.EMBEDDING)
        others = ~has_row
        has_row[others] = self._sets[name].has(keys[others])
        self.lacking[name] += int((~has_row).sum())
        return has_row


def _with_nulls(values: pa.Array, is_present: np.ndarray) -> pa.Array:
    """Spread the values over the places of a mask, with nulls between them."""
    if is_present.all():
        return values
    return values.take(pa.array(is_present.cumsum() - 1, mask=~is_present))


def _vectors(selection: Selection, places: np.ndarray) -> pa.Array:
    """A list of float32 for each of these rows. A map is given as its mean over the regions."""
    width = selection.shape[-1]
    if len(selection.shape) == 1:
        values = selection.read(places).astype(np.float32)
    else:
        values = np.empty((len(places), width), np.float32)
        step = max(1, MAP_VALUES_AT_ONCE // math.prod(selection.shape))
        for start in range(0, len(places), step):
            maps = selection.read(places[start : start + step]).astype(np.float32)
            values[start : start + step] = maps.reshape(len(maps), -1, width).mean(axis=1)
    offsets = np.arange(len(places) + 1, dtype=np.int32) * width
    return pa.ListArray.from_arrays(offsets, values.reshape(-1))


def _tags(table: pa.Table) -> pa.Array:
    """Turn a tag shard's three list columns into one list of TAG structs for each row."""
    if not len(table):
        return pa.array([], pa.list_(TAG))
    labels, scores, mids = (table[name].combine_chunks() for name in ("labels", "scores", "mids"))
    values = [column.flatten().cast(field.type) for column, field in zip((labels, scores, mids), TAG, strict=True)]
    offsets = np.append(0, labels.value_lengths().to_numpy().cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(values, fields=list(TAG)))
