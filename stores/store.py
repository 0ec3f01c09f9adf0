"""FeatureStore, the class with which Python code reads a store."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from stores import catalog, manifest, removals, runs
from stores.catalog import metadata
from stores.catalog.reader import Catalog, Match
from stores.errors import Absent, InputError, Pool5Error
from stores.files import StrPath
from stores.keys import HASH, Hashes, as_keys
from stores.references import Resolver
from stores.selection import Selection
from stores.sets import ArraySet, TagSet, open_set
from stores.tags import Tag

T = TypeVar("T")


class FeatureStore:
    """A read-only view of a store. It is safe beside a running `extract` or `compact`, and sees what they add.

    An image is named by any trailing part of its path, by the URL that the crawl gives, or by its content hash.
    """

    def __init__(self, path: StrPath = "store") -> None:
        self.root = manifest.locate(path)
        self.recipes = manifest.recipes(self.root)
        self._sets: dict[str, ArraySet | TagSet] = {}
        self._catalog: Catalog | None = None

    def __repr__(self) -> str:
        return f"FeatureStore({str(self.root)!r})"

    def __reduce__(self) -> tuple:
        return FeatureStore, (self.root,)  # a DataLoader worker opens the store afresh

    def features(self, name: str, images: Iterable[StrPath]) -> np.ndarray:
        """float16 features, one row per image, in the order asked."""
        arrays = self.arrays(name)
        return self._read(name, images, lambda hashes: arrays.select(hashes, mapped=False).read())

    def tags(self, images: Iterable[StrPath], name: str = manifest.DEFAULT_TAGS) -> list[list[Tag]]:
        """Each image's tags, best first."""
        tags = self.feature_set(name)
        if not isinstance(tags, TagSet):
            raise InputError(f"{name} holds arrays, not tags. Read it with `features`.")
        return self._read(name, images, tags.tags)

    def catalog(self, columns: Sequence[str] | None = None) -> pa.Table:
        """One row per file seen, with a column for each field that `--metadata` named."""
        return self.current_catalog().retrying(lambda snapshot: _catalog_table(snapshot, columns, self.recipes))

    def current_catalog(self) -> Catalog:
        """A snapshot of the catalog as it is now, for reading it a part at a time or through its index."""
        if self._catalog is None or not self._catalog.is_current():
            self._catalog = Catalog(self.root)
        return self._catalog

    def sources(self) -> list[str]:
        return self.current_catalog().sources

    def run_records(self) -> list[runs.Run]:
        """The runs, oldest first. A run that has rows but no record, as in format 1, gets one made from its rows."""
        records = runs.read(self.root)
        recorded = {run.id for run in records}
        inferred: dict[str, runs.Run] = {}
        for part in self.current_catalog().parts.values():
            for run_id in part.runs.keys() - recorded:
                if run_id not in inferred:
                    started = runs.text_of(datetime.fromtimestamp(part.oldest, UTC))
                    inferred[run_id] = runs.Run(run_id, "extract", started, [], outcome=runs.DONE)
                if part.source not in inferred[run_id].inputs:
                    inferred[run_id].inputs.append(part.source)
        return [*inferred.values(), *records]

    def select(self, name: str, hashes: Hashes) -> Selection:
        """The rows of these content hashes, memory-mapped for gathering many batches from."""
        arrays = self.arrays(name)
        keys = as_keys(hashes)
        removed = keys[removals.among(keys, removals.read(self.root))]
        if len(removed):
            raise InputError(f"{removed[0].decode()} has no features. It was {catalog.REMOVED}.")
        return arrays.select(keys)

    def resolve(self, images: Iterable[StrPath], within: StrPath | None = None) -> list[Match | None]:
        """What the store knows of each image (None: never seen), counting only paths under `within` if given."""
        return [matches[0] if matches else None for matches in self.matches(images, within)]

    def matches(self, images: Iterable[StrPath], within: StrPath | None = None) -> list[list[Match]]:
        """Every catalog row that each image names. The first is the one that `resolve` gives."""
        texts = _texts(images)

        def find(snapshot: Catalog) -> list[list[Match]]:
            return Resolver(snapshot, within, self._matches_without_rows).matches(texts)

        return self._with_current_statuses(self.current_catalog().retrying(find))

    def _with_current_statuses(self, found: list[list[Match]]) -> list[list[Match]]:
        """Correct the catalog where it lags: after an interrupted `remove`, or when a lost folder is back."""
        removed = removals.read(self.root)
        lost = [str(match.content_hash) for matches in found for match in matches if match.reason == catalog.LOST]
        found_again = self.holding(lost) if lost else {}
        if not removed and not found_again:
            return found

        def corrected(match: Match) -> Match:
            if match.content_hash in removed:
                return match._replace(status=catalog.IGNORED, reason=catalog.REMOVED)
            if match.content_hash in found_again:
                return match._replace(status=catalog.STORED, reason=None)
            return match

        return [list(map(corrected, matches)) for matches in found]

    def holding(self, hashes: list[str]) -> dict[str, list[str]]:
        """The feature sets that have a row for each hash. Hashes that none has are left out."""
        sets: dict[str, list[str]] = {}
        for name in manifest.recipes(self.root):
            for key in compress(hashes, self.feature_set(name).has(hashes)):
                sets.setdefault(key, []).append(name)
        return sets

    def _matches_without_rows(self, hashes: list[str]) -> dict[str, Match]:
        """A match for each of these hashes that the store knows with no catalog row, as of an overwritten file."""
        known = removals.read(self.root).intersection(hashes).union(self.holding(hashes))
        return {key: Match(content_hash=key, status=catalog.STORED, reason=None, path=key) for key in known}

    def hashes(self, images: Iterable[StrPath]) -> list[str]:
        """The content hash of each image. One that is not stored is an error that says why."""
        texts = _texts(images)
        hashes = []
        for text, match in zip(texts, self.resolve(texts), strict=True):
            if match is None:
                raise InputError(f"{text!r} is not in the store {self.root}. Run `pool5 extract` on its crawl.")
            if match.status != catalog.STORED or match.content_hash is None:
                status = match.status.replace("_", " ")
                raise InputError(f"{match.path} has no features. It was {status}: {match.reason}.")
            hashes.append(match.content_hash)
        return hashes

    def feature_set(self, name: str) -> ArraySet | TagSet:
        if name not in self._sets:
            if name not in self.recipes:
                self.recipes = manifest.recipes(self.root)  # an `extract` may have added it since
            if name not in self.recipes:
                raise InputError(
                    f"The store {self.root} has no {name} (it has: {', '.join(self.recipes) or 'nothing yet'}). "
                    f"Add it with `pool5 extract --features {'tags' if name == manifest.EMBEDDING else name}`."
                )
            self._sets[name] = open_set(self.root / name, self.recipes[name])
        return self._sets[name]

    def arrays(self, name: str) -> ArraySet:
        arrays = self.feature_set(name)
        if not isinstance(arrays, ArraySet):
            raise InputError(f"{name} holds tags. Read them with `tags`; their embeddings are {manifest.EMBEDDING!r}.")
        return arrays

    def _read(self, name: str, images: Iterable[StrPath], read: Callable[[list[str]], T]) -> T:
        """Call `read` with the content hashes of these images."""
        texts = _texts(images)
        try:
            hashes = texts if self._are_stored_hashes(name, texts) else self.hashes(texts)
            return read(hashes)
        except Absent as error:
            raise Pool5Error(f"{texts[error.index]!r} has no {name}. {error}") from None

    def _are_stored_hashes(self, name: str, texts: list[str]) -> bool:
        """Whether all are content hashes that can be read from this set, so that the catalog need not be loaded."""
        feature_set = self.feature_set(name)
        if not all(map(HASH.fullmatch, texts)):
            return False
        if not (feature_set.had(texts).all() or feature_set.has(texts).all()):
            return False
        return removals.read(self.root).isdisjoint(texts)  # an interrupted `remove` leaves rows behind


def _catalog_table(snapshot: Catalog, columns: Sequence[str] | None, feature_sets: Collection[str]) -> pa.Table:
    """These columns of the whole catalog, or all. The crawl's fields come out of the JSON in `metadata`."""
    kinds = snapshot.metadata_fields
    field_of_column = {metadata.column_name(field, feature_sets): field for field in kinds}
    known = [*catalog.SCHEMA.names, *field_of_column]
    wanted = list(columns or known)
    if unknown := set(wanted) - set(known):
        raise InputError(f"The catalog has no column {unknown.pop()!r}. It has: {', '.join(known)}.")

    stored_columns = ["metadata" if name in field_of_column else name for name in wanted]
    table = snapshot.table(list(dict.fromkeys(stored_columns)))
    fields = [field_of_column[name] for name in wanted if name in field_of_column]
    expanded = metadata.expand(table["metadata"], {field: kinds[field] for field in fields}) if fields else {}
    return pa.table(
        {name: expanded[field_of_column[name]] if name in field_of_column else table[name] for name in wanted}
    )


def _texts(images: Iterable[StrPath]) -> list[str]:
    """Names from a list, a generator, or a numpy, pandas or Arrow column."""
    if isinstance(images, str | Path):
        raise InputError(f"Give a list of images, as in [{str(images)!r}].")
    return [str(image) for image in images]
