"""Handing stored files over as Parquet: a row for each, with its metadata, vectors and tags."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, manifest, removals, runs
from stores.catalog import metadata
from stores.catalog.reader import Catalog
from stores.errors import InputError, Pool5Error
from stores.files import StrPath, human_bytes
from stores.keys import as_keys
from stores.names import printable, split_names
from stores.selection import Selection
from stores.sets import ArraySet, TagSet
from stores.store import FeatureStore
from stores.upkeep import export_files
from stores.upkeep.dates import moment

COLUMNS = ["source", "path", "content_hash", "run", "key", "url", "caption"]
TAG = pa.struct([("label", pa.string()), ("score", pa.float32()), ("mid", pa.string())])
VECTOR = pa.list_(pa.float32())
GROUP_BYTES = 32 << 20  # of vectors, in one row group
GROUP_ROWS = 32_768
MAPS_AT_ONCE = 128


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
    record = None if run is None else _finished_run(reader, run)
    run_id = record.id if record else None
    of_runs = {record.id, *record.merged} if record else None
    start = None if since is None else moment(since, "--since")
    labels = [f"run-{run_id}"] if record else []
    labels += [f"since-{start:%Y%m%dT%H%M%S}"] if start else []
    target = export_files.Target(out, "-".join(labels) or "all", reader.root)

    def write(now: Catalog) -> Exported:
        rows = Rows(reader, now, names, of_runs, start)
        files, count, size = target.write(rows.schema, rows.tables())
        return Exported(count, files, size, {name: n for name, n in rows.lacking.items() if n}, run_id)

    return reader.current_catalog().retrying(write)


def _finished_run(store: FeatureStore, wanted: str) -> runs.Run:
    """The run with this id, or the latest for `last`."""
    records = store.run_records()
    found = records[-1:] if wanted.lower() == "last" else [run for run in records if run.id == wanted]
    if not found:
        raise InputError(f"The store {store.root} has no run {wanted!r}. `pool5 status` lists its runs.")
    if found[0].outcome == runs.UNFINISHED:
        raise Pool5Error(
            f"The run {found[0].id} is under way or was interrupted, so its export would not be whole. Let it end, or "
            f"run the same `pool5 {found[0].command}` again. `--since {found[0].started}` gives what it has so far."
        )
    return found[0]


class Rows:
    """The rows of one export, made a row group at a time."""

    def __init__(
        self, store: FeatureStore, now: Catalog, names: list[str], of_runs: set[str] | None, since: datetime | None
    ) -> None:
        self._root, self._catalog, self._runs, self._since = store.root, now, of_runs, since
        self._sets = {name: store.feature_set(name) for name in names}
        if taken := set(names) & set(COLUMNS):
            raise InputError(
                f"The feature set {taken.pop()} is named as another column is. Leave it out of --features."
            )
        self._fields = now.metadata_fields
        self.lacking = dict.fromkeys(names, 0)
        columns = [catalog.SCHEMA.field(name) for name in COLUMNS]
        columns += [(metadata.column_name(n, store.recipes), metadata.TYPES[k]) for n, k in self._fields.items()]
        columns += [(name, pa.list_(TAG) if isinstance(held, TagSet) else VECTOR) for name, held in self._sets.items()]
        self.schema = pa.schema(columns)
        width = sum(held.shape[-1] for held in self._sets.values() if isinstance(held, ArraySet))
        self._group_rows = max(1, min(GROUP_ROWS, GROUP_BYTES // (4 * width + 1)))

    def tables(self) -> Iterator[pa.Table]:
        parts = [
            name
            for name, part in self._catalog.parts.items()
            if (self._runs is None or not self._runs.isdisjoint(part.runs))
            and (self._since is None or part.newest >= self._since.timestamp())
        ]
        for batch in self._catalog.batches(parts):
            yield from self._with_features(self._chosen(batch))

    def _chosen(self, parts: list[str]) -> pa.Table:
        rows = self._catalog.table([*COLUMNS, "metadata", "status", "first_seen", "features"], parts)
        wanted = pc.field("status") == catalog.STORED
        if self._runs is not None:
            wanted &= pc.field("run").isin(list(self._runs))
        if self._since is not None:
            wanted &= pc.field("first_seen") >= pa.scalar(self._since, catalog.TIME)
        rows = rows.filter(wanted)
        return rows.filter(~removals.among(rows["content_hash"], removals.read(self._root)))  # an interrupted `remove`

    def _with_features(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Looking many keys up at once is cheaper than a row group at a time."""
        keys = as_keys(rows["content_hash"])
        held = {name: self._held(name, rows["features"], keys) for name in self._sets}
        arrays = {name: found for name, found in self._sets.items() if isinstance(found, ArraySet)}
        selections = {name: found.select(keys, ~held[name], mapped=False) for name, found in arrays.items()}
        for start in range(0, len(rows), self._group_rows):
            some = rows[start : start + self._group_rows]
            places = np.arange(start, start + len(some))
            columns = [*some.select(COLUMNS).columns, *metadata.expand(some["metadata"], self._fields).values()]
            for name, found in self._sets.items():
                present = held[name][places]
                if isinstance(found, TagSet):
                    values = _tags(found.table(keys[places[present]]))
                else:
                    values = _vectors(selections[name], places[present])
                columns.append(values if present.all() else values.take(pa.array(present.cumsum() - 1, mask=~present)))
            yield pa.table(columns, self.schema)

    def _held(self, name: str, promised: pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
        """A set that the catalog promises is taken to be there, so that a lost shard is an error and never a null."""
        feature_set = self._sets[name]
        held = catalog.promises(promised, manifest.EMBEDDING if isinstance(feature_set, TagSet) else name)
        held[~held] = feature_set.has(keys[~held])
        self.lacking[name] += int((~held).sum())
        return held


def _vectors(selection: Selection, places: np.ndarray) -> pa.Array:
    """A map is given as its mean over the regions."""
    width = selection.shape[-1]
    if len(selection.shape) == 1:
        values = selection.read(places).astype(np.float32)
    else:
        values = np.empty((len(places), width), np.float32)
        for start in range(0, len(places), MAPS_AT_ONCE):
            maps = selection.read(places[start : start + MAPS_AT_ONCE]).astype(np.float32)
            values[start : start + MAPS_AT_ONCE] = maps.reshape(len(maps), -1, width).mean(axis=1)
    return pa.ListArray.from_arrays(np.arange(len(places) + 1, dtype=np.int32) * width, values.reshape(-1))


def _tags(table: pa.Table) -> pa.Array:
    if not len(table):
        return pa.array([], pa.list_(TAG))
    lists = [table[name].combine_chunks() for name in ("labels", "scores", "mids")]
    values = [column.flatten().cast(field.type) for column, field in zip(lists, TAG, strict=True)]
    offsets = np.append(0, lists[0].value_lengths().to_numpy().cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(values, fields=list(TAG)))
