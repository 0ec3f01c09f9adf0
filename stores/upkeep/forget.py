"""Retention: dropping old rows from the catalog, and freeing the contents that nothing else names. It bans nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, journal, manifest
from stores.batches import batched
from stores.catalog import entries, history
from stores.catalog.parts import Part
from stores.catalog.reader import ROWS_AT_ONCE, Catalog
from stores.catalog.writer import CatalogWriter
from stores.errors import InputError, Pool5Error
from stores.files import StrPath, exclusive, human_bytes, make_folder
from stores.index import Marks
from stores.keys import KeyIndex, as_keys, content_hash, packed
from stores.names import listed
from stores.store import FeatureStore
from stores.tables.imported import pictures_in_tables
from stores.upkeep import recipes
from stores.upkeep.compact import drop_rows


@dataclass(frozen=True)
class Criteria:
    """Which rows to forget. A row must meet all that are given."""

    places: Sequence[str] = ()  # folders, archives or files, as the catalog spells them
    before: datetime | None = None
    has_gone: Callable[[str, list[str]], list[bool]] | None = None  # asked of files, by source and path


@dataclass
class Forgotten:
    """What `forget` did, or with `dry_run` would do."""

    dry_run: bool
    rows: int = 0
    sources: dict[str, int] = field(default_factory=dict)  # the rows, by source
    images: int = 0  # whose features are freed
    bytes: int = 0
    kept_for_tables: int = 0  # images that only an imported table still names
    in_doubt: list[str] = field(default_factory=list)  # folders that `--missing` passed over

    def __str__(self) -> str:
        dropped, freed = ("Would drop", "free") if self.dry_run else ("Dropped", "freed")
        lines = [
            f"{dropped} {self.rows:,} catalog rows, and {freed} {self.images:,} images ({human_bytes(self.bytes)})."
            + listed([f"{count:,} rows of {source}" for source, count in self.sources.items()])
        ]
        if self.kept_for_tables:
            lines.append(f"Images that stay because an imported table names them: {self.kept_for_tables:,}.")
        if self.in_doubt:
            lines.append(
                "These folders are missing or empty, as on a disk that is not mounted, so their rows stay. "
                f"To drop one, name it with --source:{listed(self.in_doubt)}"
            )
        lines.append("Nothing was changed." if self.dry_run else "Nothing is banned: `extract` can store them again.")
        return "\n".join(lines)


def forget(store: StrPath, criteria: Criteria, dry_run: bool = False) -> Forgotten:
    root = manifest.locate(store)
    with ExitStack() as stack:
        if dry_run:
            return Catalog(manifest.existing(root)).retrying(lambda now: Forgetting(now, criteria).result)
        stack.enter_context(manifest.writing(root))
        make_folder(root / "tables")
        stack.enter_context(exclusive(root / "tables" / ".lock"))
        writer = CatalogWriter(root)
        forgetting = Forgetting(writer, criteria)
        forgetting.carry_out(writer)
        return forgetting.result


class Forgetting:
    """What one `forget` comes to. Making it changes nothing."""

    def __init__(self, now: Catalog, criteria: Criteria) -> None:
        self._catalog, self._criteria = now, criteria
        self._store = store = FeatureStore(now.root)
        self._rows, self._earlier = Marks(now.index), Marks(now.index)  # of the catalog, that go
        self._doomed = {name: Marks(store.feature_set(name).refresh()) for name in store.recipes}
        self._kept_prefix = f"kept-{_version_of_tables(now.root)}-"  # notes that need no second look while it stands
        notes = journal.files(now.root, journal.FORGOTTEN)
        self._old_notes = [path for path in notes if not path.name.startswith(self._kept_prefix)]
        self._unfinished = [] if criteria.has_gone else journal.files(now.root, journal.FOLDER)
        self._sources = Counter[str]()
        self._promised: set[str] = set()  # the feature sets of the rows that go
        self._unmatched = set(criteria.places)
        self._parts = [part.name for part in now.parts.values() if self._may_match(part) and self._mark(part)]
        self._kept_images = 0
        self._kept = list(map(self._mark_contents, self._candidates()))  # a mask for each batch
        self._refuse_mistakes()

    @property
    def result(self) -> Forgotten:
        return Forgotten(
            dry_run=not isinstance(self._catalog, CatalogWriter),
            rows=self._sources.total(),
            sources=dict((+self._sources).most_common()),
            images=max((marks.count for marks in self._doomed.values()), default=0),
            bytes=sum(marks.size for marks in self._doomed.values()),
            kept_for_tables=self._kept_images,
        )

    def _may_match(self, part: Part) -> bool:
        places, before = self._criteria.places, self._criteria.before
        if places:
            return any(map(part.may_hold, places))
        return before is None or part.oldest < before.timestamp()

    def _mark(self, part: Part) -> bool:
        """Flag the part's rows and earlier contents that go, and say whether there are any."""
        places, before, has_gone = self._criteria.places, self._criteria.before, self._criteria.has_gone
        rows = self._catalog.read(part.name, ["source", "path", "archive", "first_seen", "earlier_seen", "features"])
        chosen = self._in_places(catalog.full_paths(rows), filter(part.may_hold, places))
        if has_gone and chosen.any():
            files = catalog.file_column(rows)
            paths = files.filter(chosen).unique()
            chosen &= pc.is_in(files, paths.filter(has_gone(part.source, paths.to_pylist()))).to_numpy()

        times = pc.split_pattern(rows["earlier_seen"], ",").combine_chunks()
        owners = pc.list_parent_indices(times).to_numpy()
        earlier = chosen[owners]
        if before is not None:
            chosen &= pc.less(rows["first_seen"], pa.scalar(before, catalog.TIME)).to_numpy()
            earlier &= chosen[owners] | (pc.list_flatten(times).cast(pa.int64()).to_numpy() < before.timestamp())
        self._rows.of(part.name)[: len(chosen)] = chosen
        self._earlier.of(part.name)[: len(earlier)] = earlier
        self._sources[part.source] += int(chosen.sum())
        self._promised |= catalog.promised_sets(rows["features"].filter(chosen))
        return bool(chosen.any() or earlier.any())

    def _dropped_contents(self, batch: list[str]) -> pa.Table:
        """The contents that these parts lose, each with its path."""
        tables = [journal.SCHEMA.empty_table()]
        for name in batch:
            rows = self._catalog.read(name, ["source", "path", "content_hash", "earlier"])
            paths = catalog.full_paths(rows)
            held = pa.table([paths, rows["content_hash"]], journal.SCHEMA)
            tables.append(held.filter(self._rows.of(name)[: len(rows)]).drop_null())
            hashes = pc.split_pattern(rows["earlier"], ",").combine_chunks()
            once_held = pa.table([paths.take(pc.list_parent_indices(hashes)), pc.list_flatten(hashes)], journal.SCHEMA)
            tables.append(once_held.filter(self._earlier.of(name)[: len(once_held)]))
        return pa.concat_tables(tables)

    def _candidates(self) -> Iterator[pa.Table]:
        """The contents that may go, with their paths: from the catalog, from earlier notes and from killed runs."""
        yield from map(self._dropped_contents, self._catalog.batches(self._parts))
        killed = (notes.filter(self._chosen_notes(path, notes)) for path, notes in journal.read(self._unfinished))
        noted = chain((notes for _, notes in journal.read(self._old_notes)), killed)
        yield from map(pa.concat_tables, batched(noted, len, ROWS_AT_ONCE))

    def _chosen_notes(self, path: Path, notes: pa.Table) -> np.ndarray:
        places, before = self._criteria.places, self._criteria.before
        is_old = before is None or path.stat().st_mtime < before.timestamp()
        return self._in_places(notes["path"], places) & is_old

    def _in_places(self, full_paths: pa.ChunkedArray, places: Iterable[str]) -> np.ndarray:
        chosen = np.full(len(full_paths), not self._criteria.places)
        for place in places:
            if (under := catalog.is_under(full_paths, place)).any():
                self._unmatched.discard(place)
            chosen |= under
        return chosen

    def _mark_contents(self, contents: pa.Table) -> np.ndarray:
        """Flag the rows of features that go. Returns which contents stay only because a table names them."""
        self._in_places(contents["path"], list(self._unmatched))  # a killed `forget` has left only its notes
        hashes = as_keys(contents["content_hash"].unique())
        unnamed = np.ones(len(hashes), bool)
        for keys, going in (packed(hashes), self._rows), (entries.earlier_keys(hashes), self._earlier):
            hits = self._catalog.index.find(keys)
            unnamed[hits.queries[~going.at(hits)]] = False
        hashes = hashes[unnamed]
        places, in_tables = KeyIndex(hashes), np.zeros(len(hashes), bool)
        for named in pictures_in_tables(self._store.root) if len(hashes) else ():
            found = places.find(named)
            in_tables[found[found >= 0]] = True
        self._kept_images += int(in_tables.sum())
        for marks in self._doomed.values():
            marks.mark(packed(hashes[~in_tables]))
        return KeyIndex(hashes[in_tables]).has(contents["content_hash"])

    def _refuse_mistakes(self) -> None:
        if self._unmatched:
            raise InputError(
                f"Nothing was forgotten, as the store has no rows from {min(self._unmatched)}. "
                f"Give --source one of its sources, or a folder or an archive in one:{listed(self._catalog.sources)}"
            )
        recipes.require_every_shard(self._store)
        for folder in recipes.absent_sets(self._store, self._promised):
            raise Pool5Error(
                f"Nothing was forgotten, as {folder} is missing or empty. Mount it and run this again. "
                "If it is gone for good, run `pool5 verify --repair`."
            )

    def carry_out(self, writer: CatalogWriter) -> None:
        """The contents are noted first, so that the next `forget` can finish one that is killed."""
        folder = self._store.root / journal.FORGOTTEN
        notes = list(self._old_notes)
        for contents, is_kept in zip(self._candidates(), self._kept, strict=True):
            if is_kept.any():
                journal.write(folder, contents.filter(is_kept), self._kept_prefix)
            if not is_kept.all():
                notes.append(journal.write(folder, contents.filter(~is_kept)))
        archives = [self._drop_from(writer, name) for name in self._parts]
        # An archive that lost some of its rows must not pass for finished, or they would be as good as banned.
        for start in range(0, len(archives), 16):
            if len(left := writer.take_out(pa.chunked_array(archives[start : start + 16], pa.string()))):
                writer.add(catalog.with_values(left, True, metadata_stamp=None))
        writer.commit()
        for name, marks in self._doomed.items():
            drop_rows(self._store.feature_set(name), marks)
        for path, killed in journal.read(self._unfinished):
            if (chosen := self._chosen_notes(path, killed)).any():
                notes.append(path)
                if not chosen.all():
                    journal.write(path.parent, killed.filter(~chosen))
        for path in notes:
            path.unlink()

    def _drop_from(self, writer: CatalogWriter, part: str) -> pa.Array:
        """Write the part without what goes. Returns the archives that lost rows."""
        rows = writer.read(part)
        going, earlier_going = self._rows.of(part)[: len(rows)], iter(self._earlier.of(part))
        staying = {}
        for row in np.flatnonzero(pc.is_valid(rows["earlier"]).to_numpy()).tolist():
            earlier = history.earlier_of(rows["earlier"][row].as_py(), rows["earlier_seen"][row].as_py())
            staying[row] = {key: seen for key, seen in earlier.items() if not next(earlier_going)}
        writer.replace(part, history.with_earlier(rows, staying).filter(~going))
        return catalog.full_files(rows.filter(going).filter(pc.field("archive").is_valid())).unique()


def _version_of_tables(root: Path) -> str:
    files = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(root.glob("tables/*.parquet"))
    ]
    return content_hash(repr(files).encode())
