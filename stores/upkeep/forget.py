"""`forget`: drops old rows from the catalog, and frees the features that nothing else names. It bans nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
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
from stores.index import EntryFlags
from stores.keys import KeyIndex, as_keys, content_hash, packed
from stores.names import listed
from stores.store import FeatureStore
from stores.tables.imported import pictures_in_tables
from stores.upkeep import recipes
from stores.upkeep.rewrite import drop_rows

PARTS_AT_ONCE = 16  # whose archives are marked as unfinished together


@dataclass(frozen=True)
class Criteria:
    """Which rows to forget. A row must meet all that are given."""

    places: Sequence[str] = ()  # folders, archives or files, as the catalog spells them
    before: datetime | None = None
    has_gone: Callable[[str, list[str]], list[bool]] | None = None  # given a source and paths, which files are missing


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
        dropped = "Would drop" if self.dry_run else "Dropped"
        freed = "free" if self.dry_run else "freed"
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
    if dry_run:
        snapshot = FeatureStore(root).current_catalog()
        return snapshot.retrying(lambda current: ForgetPlan(current, criteria).summary(dry_run=True))
    with manifest.writing(root):
        make_folder(root / "tables")
        with exclusive(root / "tables" / ".lock"):  # so that no `import` names a picture while it is being freed
            writer = CatalogWriter(root)
            plan = ForgetPlan(writer, criteria)
            plan.carry_out(writer)
            return plan.summary(dry_run=False)


class ForgetPlan:
    """The catalog rows and the features that one `forget` drops. Making a plan changes nothing."""

    def __init__(self, snapshot: Catalog, criteria: Criteria) -> None:
        self._catalog = snapshot
        self._criteria = criteria
        self._store = FeatureStore(snapshot.root)
        self._dropped_rows = EntryFlags(snapshot.index)
        self._dropped_earlier = EntryFlags(snapshot.index)  # by a hash's place in `entries.earlier_hashes`
        self._dropped_features = {
            name: EntryFlags(self._store.feature_set(name).refresh()) for name in self._store.recipes
        }

        # The notes of contents that were kept for a table need no second look until the tables change.
        self._kept_prefix = f"kept-{_version_of_tables(snapshot.root)}-"
        notes = journal.files(snapshot.root, journal.FORGOTTEN)
        self._notes_of_forgets = [path for path in notes if not path.name.startswith(self._kept_prefix)]
        self._notes_of_killed_runs = [] if criteria.has_gone else journal.files(snapshot.root, journal.FOLDER)

        self._unmatched_places = set(criteria.places)
        self._rows_by_source = Counter[str]()
        self._sets_of_dropped_rows: set[str] = set()
        self._changed_parts: list[str] = []
        for part in snapshot.parts.values():
            if self._may_match(part):
                self._flag_rows(part)

        self._kept_images = 0
        self._kept_masks = [self._flag_features(contents) for contents in self._candidates()]
        self._refuse_mistakes()

    def summary(self, dry_run: bool) -> Forgotten:
        features = self._dropped_features.values()
        return Forgotten(
            dry_run=dry_run,
            rows=self._rows_by_source.total(),
            sources={source: count for source, count in self._rows_by_source.most_common() if count},
            images=max((flags.count for flags in features), default=0),
            bytes=sum(flags.size for flags in features),
            kept_for_tables=self._kept_images,
        )

    def _may_match(self, part: Part) -> bool:
        if self._criteria.places:
            return any(part.may_hold(place) for place in self._criteria.places)
        before = self._criteria.before
        return before is None or part.oldest < before.timestamp()

    def _flag_rows(self, part: Part) -> None:
        """Flag the rows of a part that meet the criteria, and likewise the earlier contents of its rows."""
        criteria = self._criteria
        rows = self._catalog.read(part.name, ["source", "path", "archive", "first_seen", "earlier_seen", "features"])
        is_dropped = self._match_places(catalog.full_paths(rows), filter(part.may_hold, criteria.places))
        if criteria.has_gone and is_dropped.any():
            files = catalog.file_column(rows)
            asked = files.filter(is_dropped).unique()
            missing = asked.filter(criteria.has_gone(part.source, asked.to_pylist()))
            is_dropped &= pc.is_in(files, missing).to_numpy()

        earlier_times = pc.split_pattern(rows["earlier_seen"], ",").combine_chunks()
        row_of_earlier = pc.list_parent_indices(earlier_times).to_numpy()
        is_earlier_dropped = is_dropped[row_of_earlier]
        if criteria.before is not None:
            is_dropped &= pc.less(rows["first_seen"], pa.scalar(criteria.before, catalog.TIME)).to_numpy()
            is_old = pc.list_flatten(earlier_times).cast(pa.int64()).to_numpy() < criteria.before.timestamp()
            is_earlier_dropped &= is_old | is_dropped[row_of_earlier]

        self._dropped_rows.of_file(part.name)[: len(rows)] = is_dropped
        self._dropped_earlier.of_file(part.name)[: len(row_of_earlier)] = is_earlier_dropped
        self._rows_by_source[part.source] += int(is_dropped.sum())
        self._sets_of_dropped_rows |= catalog.promised_sets(rows["features"].filter(is_dropped))
        if is_dropped.any() or is_earlier_dropped.any():
            self._changed_parts.append(part.name)

    def _match_places(self, full_paths: pa.ChunkedArray, places: Iterable[str]) -> np.ndarray:
        """Which paths are in these places (all, if the criteria give none). A place with a match is noted as found."""
        is_in_place = np.full(len(full_paths), not self._criteria.places)
        for place in places:
            is_under = catalog.is_under(full_paths, place)
            if is_under.any():
                self._unmatched_places.discard(place)
            is_in_place |= is_under
        return is_in_place

    def _candidates(self) -> Iterator[pa.Table]:
        """The path and hash of each content that may be freed. Every call yields the same batches."""
        for batch in self._catalog.batches(self._changed_parts):
            yield pa.concat_tables([self._dropped_contents(part) for part in batch])
        for tables in batched(self._noted_contents(), len, ROWS_AT_ONCE):
            yield pa.concat_tables(tables)

    def _dropped_contents(self, part: str) -> pa.Table:
        """The current and the earlier contents that a part loses."""
        rows = self._catalog.read(part, ["source", "path", "content_hash", "earlier"])
        paths = catalog.full_paths(rows)
        current = pa.table([paths, rows["content_hash"]], journal.SCHEMA)
        current = current.filter(self._dropped_rows.of_file(part)[: len(current)]).drop_null()
        hashes = pc.split_pattern(rows["earlier"], ",").combine_chunks()
        earlier = pa.table([paths.take(pc.list_parent_indices(hashes)), pc.list_flatten(hashes)], journal.SCHEMA)
        earlier = earlier.filter(self._dropped_earlier.of_file(part)[: len(earlier)])
        return pa.concat_tables([current, earlier])

    def _noted_contents(self) -> Iterator[pa.Table]:
        """All that earlier `forget`s did not free, and the contents of killed runs that meet the criteria."""
        for _, notes in journal.read(self._notes_of_forgets):
            yield notes
        for path, notes in journal.read(self._notes_of_killed_runs):
            yield notes.filter(self._matching_notes(path, notes))

    def _matching_notes(self, path: Path, notes: pa.Table) -> np.ndarray:
        """Which notes of a killed run meet the criteria. Their date is that of their file."""
        before = self._criteria.before
        is_old = before is None or path.stat().st_mtime < before.timestamp()
        return self._match_places(notes["path"], self._criteria.places) & is_old

    def _flag_features(self, contents: pa.Table) -> np.ndarray:
        """Flag the features of the contents that nothing will name. Return a mask of those that only a table names."""
        self._match_places(contents["path"], list(self._unmatched_places))  # a killed `forget` left only its notes
        hashes = as_keys(contents["content_hash"].unique())
        hashes = hashes[~self._stay_in_catalog(hashes)]
        is_in_table = _are_in_tables(self._store.root, hashes)
        self._kept_images += int(is_in_table.sum())
        freed = packed(hashes[~is_in_table])
        for flags in self._dropped_features.values():
            flags.flag_keys(freed)
        return KeyIndex(hashes[is_in_table]).has(contents["content_hash"])

    def _stay_in_catalog(self, hashes: np.ndarray) -> np.ndarray:
        """Which contents the catalog will still name, as a path's current or earlier one."""
        stays = np.zeros(len(hashes), bool)
        lookups = [(packed(hashes), self._dropped_rows), (entries.earlier_keys(hashes), self._dropped_earlier)]
        for keys, dropped in lookups:
            hits = self._catalog.index.find(keys)
            stays[hits.queries[~dropped.of_hits(hits)]] = True
        return stays

    def _refuse_mistakes(self) -> None:
        if self._unmatched_places:
            raise InputError(
                f"Nothing was forgotten, as the store has no rows from {min(self._unmatched_places)}. "
                f"Give --source one of its sources, or a folder or an archive in one:{listed(self._catalog.sources)}"
            )
        recipes.require_every_shard(self._store)
        if absent := recipes.absent_sets(self._store, self._sets_of_dropped_rows):
            raise Pool5Error(
                f"Nothing was forgotten, as {absent[0]} is missing or empty. Mount it and run this again. "
                "If it is gone for good, run `pool5 verify --repair`."
            )

    def carry_out(self, writer: CatalogWriter) -> None:
        """The contents are noted first and the notes deleted last, so the next `forget` can finish a killed one."""
        spent_notes = [*self._notes_of_forgets, *self._note_candidates()]
        archives = [self._rewrite_part(writer, part) for part in self._changed_parts]
        _mark_as_unfinished(writer, archives)
        writer.commit()
        for name, flags in self._dropped_features.items():
            drop_rows(self._store.feature_set(name), flags)
        spent_notes += self._trim_notes_of_killed_runs()
        for path in spent_notes:
            path.unlink()

    def _note_candidates(self) -> list[Path]:
        """Write the candidates to the journal. Return the files to delete once the features are freed."""
        folder = self._store.root / journal.FORGOTTEN
        written = []
        for contents, is_kept in zip(self._candidates(), self._kept_masks, strict=True):
            if is_kept.any():
                journal.write(folder, contents.filter(is_kept), self._kept_prefix)
            if not is_kept.all():
                written.append(journal.write(folder, contents.filter(~is_kept)))
        return written

    def _rewrite_part(self, writer: CatalogWriter, part: str) -> pa.Array:
        """Write a part without its flagged rows and earlier contents. Return the archives that lost rows."""
        rows = writer.read(part)
        is_dropped = self._dropped_rows.of_file(part)[: len(rows)]
        earlier_flags = iter(self._dropped_earlier.of_file(part))  # one for each hash, row after row
        kept_earlier = {}
        for row in np.flatnonzero(pc.is_valid(rows["earlier"]).to_numpy()).tolist():
            earlier = history.earlier_of(rows["earlier"][row].as_py(), rows["earlier_seen"][row].as_py())
            kept_earlier[row] = {key: seen for key, seen in earlier.items() if not next(earlier_flags)}
        writer.replace(part, history.with_earlier(rows, kept_earlier).filter(~is_dropped))
        dropped_members = rows.filter(is_dropped).filter(pc.field("archive").is_valid())
        return catalog.full_files(dropped_members).unique()

    def _trim_notes_of_killed_runs(self) -> list[Path]:
        """Return the files of notes that have a match. Their other notes are first copied into new files."""
        spent = []
        for path, notes in journal.read(self._notes_of_killed_runs):
            is_match = self._matching_notes(path, notes)
            if is_match.any():
                spent.append(path)
                if not is_match.all():
                    journal.write(path.parent, notes.filter(~is_match))
        return spent


def _mark_as_unfinished(writer: CatalogWriter, archives: list[pa.Array]) -> None:
    """Have the next run read these archives again. Otherwise the members that were forgotten would never come back."""
    for start in range(0, len(archives), PARTS_AT_ONCE):
        members = writer.take_out(pa.chunked_array(archives[start : start + PARTS_AT_ONCE], pa.string()))
        if len(members):
            writer.add(catalog.with_values(members, True, metadata_stamp=None))


def _are_in_tables(root: Path, keys: np.ndarray) -> np.ndarray:
    """Which of these distinct keys an imported table names."""
    is_named = np.zeros(len(keys), bool)
    if len(keys):
        positions = KeyIndex(keys)
        for pictures in pictures_in_tables(root):
            found = positions.find(pictures)
            is_named[found[found >= 0]] = True
    return is_named


def _version_of_tables(root: Path) -> str:
    """A hash that changes whenever an imported table does."""
    paths = sorted(root.glob("tables/*.parquet"))
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return content_hash(repr(states).encode())
