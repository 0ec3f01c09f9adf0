"""FeatureStore: reading a store from Python."""

from collections.abc import Callable, Iterable, Sequence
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
        """One row per file seen, with a column for each further field that `--metadata` named."""

        def read(now: Catalog) -> pa.Table:
            fields = {metadata.column_name(name, self.recipes): name for name in now.metadata_fields}
            known = [*catalog.SCHEMA.names, *fields]
            wanted = list(columns or known)
            if unknown := set(wanted) - set(known):
                raise InputError(f"The catalog has no column {unknown.pop()!r}. It has: {', '.join(known)}.")
            kinds = {fields[name]: now.metadata_fields[fields[name]] for name in wanted if name in fields}
            table = now.table(list(dict.fromkeys("metadata" if name in fields else name for name in wanted)))
            further = metadata.expand(table["metadata"], kinds) if kinds else {}
            return pa.table({name: further[fields[name]] if name in fields else table[name] for name in wanted})

        return self.current_catalog().retrying(read)

    def current_catalog(self) -> Catalog:
        """For reading the catalog a part at a time, or through its index."""
        if self._catalog is None or not self._catalog.is_current():
            self._catalog = Catalog(self.root)
        return self._catalog

    def sources(self) -> list[str]:
        return self.current_catalog().sources

    def run_records(self) -> list[runs.Run]:
        """Oldest first. Rows whose run has no record, as those of format 1, get one that is made from them."""
        records = runs.read(self.root)
        recorded = {run.id for run in records}
        made: dict[str, runs.Run] = {}
        for part in self.current_catalog().parts.values():
            for name in part.runs.keys() - recorded:
                started = runs.text_of(datetime.fromtimestamp(part.oldest, UTC))
                run = made.setdefault(name, runs.Run(name, "extract", started, [], outcome=runs.DONE))
                run.inputs.extend({part.source} - set(run.inputs))
        return [*made.values(), *records]

    def select(self, name: str, hashes: Hashes) -> Selection:
        """Rows by content hash, mapped for gathering many batches from."""
        arrays, keys = self.arrays(name), as_keys(hashes)
        if (gone := keys[removals.among(keys, removals.read(self.root))]).size:
            raise InputError(f"{gone[0].decode()} has no features. It was {catalog.REMOVED}.")
        return arrays.select(keys)

    def resolve(self, images: Iterable[StrPath], within: StrPath | None = None) -> list[Match | None]:
        """What the store knows of each image (None: never seen), counting only paths under `within` if given."""
        return [matches[0] if matches else None for matches in self.matches(images, within)]

    def matches(self, images: Iterable[StrPath], within: StrPath | None = None) -> list[list[Match]]:
        """Every catalog row that each image names. The first is the one that `resolve` gives."""
        texts = _texts(images)
        found = self.current_catalog().retrying(lambda now: Resolver(now, within, self._unlisted).matches(texts))
        return self._up_to_date(found)

    def _up_to_date(self, found: list[list[Match]]) -> list[list[Match]]:
        """Correct the catalog where it lags: after an interrupted `remove`, or when a lost folder is back."""
        removed = removals.read(self.root)
        lost = [str(match.content_hash) for matches in found for match in matches if match.reason == catalog.LOST]
        back = self.holding(lost) if lost else {}

        def corrected(match: Match) -> Match:
            if match.content_hash in removed:
                return match._replace(status=catalog.IGNORED, reason=catalog.REMOVED)
            return match._replace(status=catalog.STORED, reason=None) if match.content_hash in back else match

        return [list(map(corrected, matches)) for matches in found] if removed or back else found

    def holding(self, hashes: list[str]) -> dict[str, list[str]]:
        """The feature sets that have a row for each hash. Hashes that none has are left out."""
        sets: dict[str, list[str]] = {}
        for name in manifest.recipes(self.root):
            for key in compress(hashes, self.feature_set(name).has(hashes)):
                sets.setdefault(key, []).append(name)
        return sets

    def _unlisted(self, hashes: list[str]) -> dict[str, Match]:
        """Contents that have no catalog row, as when their file was overwritten."""
        known = removals.read(self.root).intersection(hashes).union(self.holding(hashes))
        return {key: Match(key, catalog.STORED, None, key) for key in known}

    def hashes(self, images: Iterable[StrPath]) -> list[str]:
        """The content hash of each image. One that is not stored is an error that says why."""
        images, hashes = _texts(images), []
        for image, match in zip(images, self.resolve(images), strict=True):
            if match is None:
                raise InputError(f"{image!r} is not in the store {self.root}. Run `pool5 extract` on its crawl.")
            elif match.status != catalog.STORED or match.content_hash is None:
                raise InputError(
                    f"{match.path} has no features. It was {match.status.replace('_', ' ')}: {match.reason}."
                )
            else:
                hashes.append(match.content_hash)
        return hashes

    def feature_set(self, name: str) -> ArraySet | TagSet:
        if name not in self._sets:
            if name not in self.recipes:
                self.recipes = manifest.recipes(self.root)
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
        images = _texts(images)
        try:
            return read(images if self._are_keys(name, images) else self.hashes(images))
        except Absent as error:
            raise Pool5Error(f"{images[error.index]!r} has no {name}. {error}") from None

    def _are_keys(self, name: str, images: list[str]) -> bool:
        """Whether all are content hashes that the set may give out, so that the catalog need not be loaded."""
        held = self.feature_set(name)
        return (
            all(map(HASH.fullmatch, images))
            and bool(held.had(images).all() or held.has(images).all())
            and removals.read(self.root).isdisjoint(images)  # an interrupted `remove` leaves rows behind
        )


def _texts(images: Iterable[StrPath]) -> list[str]:
    """Names from a list, a generator, or a numpy, pandas or Arrow column."""
    if isinstance(images, str | Path):
        raise InputError(f"Give a list of images, as in [{str(images)!r}].")
    return [str(image) for image in images]
