"""Bind each row's image reference to the content that it names, within one source."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from stores import catalog, manifest
from stores.catalog.reader import Match
from stores.errors import AmbiguousReference, InputError
from stores.files import StrPath
from stores.names import holds
from stores.references import location
from stores.store import FeatureStore
from stores.tables.table import HASH_COLUMN, Table

WINDOWS_SEPARATOR = re.compile(r"\\(?!x[0-9a-f]{2})")  # \xNN is an escaped byte of a name


def bind_images(
    table: Table, store: StrPath = "store", images_root: StrPath | None = None, missing_images: str = "error"
) -> Table:
    """The table with its `image_hashes`. A picture that was set aside is masked.

    One that the store has never seen is an error, unless `missing_images` is "mask".
    """
    return Binder(store, images_root, missing_images).bind(table)


@dataclass
class Binder:
    """Opens the store once, and only if a table names a picture."""

    path: StrPath
    root: StrPath | None
    missing_images: str

    def __post_init__(self) -> None:
        if self.missing_images not in ("error", "mask"):
            raise InputError(f"missing_images is {self.missing_images!r}. Use error or mask.")

    @cached_property
    def store(self) -> FeatureStore | None:
        return FeatureStore(self.path) if (manifest.locate(self.path) / manifest.FILE).exists() else None

    @cached_property
    def sources(self) -> list[str]:
        return self.store.sources() if self.store else []

    def bind(self, table: Table) -> Table:
        if HASH_COLUMN in table or not table.filled("image"):
            return table
        rows = [row for row, reference in enumerate(table["image"]) if reference]
        matches = self._resolve(table, rows, self.store) if self.store else [None] * len(rows)
        missing = [row for row, match in zip(rows, matches, strict=True) if match is None]
        if missing and self.missing_images == "error":
            where = f"from {self.root} into" if self.root else "into"
            cause = f"was never extracted {where} the store" if self.store else "needs a store, and there is none at"
            raise InputError(
                f"{table.places[missing[0]]}: the picture {table['image'][missing[0]]!r} {cause} {self.path} "
                f"({len(missing):,} of {len(rows):,} pictures are missing). Run `pool5 extract --images DIR` on their "
                "crawl, name another --store, or pass --missing-images mask if they are dead links."
                + f" {table.picture_names}".rstrip()
            )
        hashes: list[str | None] = [None] * len(table)
        for row, match in zip(rows, matches, strict=True):
            if match and match.status == catalog.STORED:
                hashes[row] = match.content_hash
        return table.with_column(HASH_COLUMN, pa.array(hashes, pa.string()))

    def _resolve(self, table: Table, rows: list[int], store: FeatureStore) -> list[Match | None]:
        references = [WINDOWS_SEPARATOR.sub("/", table["image"][row]) for row in rows]
        root, sources = self.root, self.sources
        listed = "".join(f"\n  {source}" for source in sources[:10])
        if root is not None and not _overlaps(location(root), sources):
            raise InputError(f"Nothing was extracted from {root}. Extract it, or give --images-root one of:{listed}")
        try:
            matches = store.resolve(references, root)
        except AmbiguousReference as error:
            raise InputError(
                f"{table.places[rows[error.index]]}: {error}\nOr name the table's own crawl with --images-root."
            ) from None
        if root is None and len(sources) > 1:
            endings = Counter(ending for source in sources for ending in _endings(source))
            for row, reference, match in zip(rows, references, matches, strict=True):
                if match and not _names_its_source(reference, match, endings):
                    raise InputError(
                        f"{table.places[row]}: the store has several sources, and {reference!r} does not say which "
                        f"one it is from. Crawlers reuse names, so give --images-root the table's own:{listed}"
                    )
        return matches


def _overlaps(root: str, sources: list[str]) -> bool:
    return any(holds(source, root) or holds(root, source) for source in sources)


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _names_its_source(reference: str, match: Match, endings: Counter[str]) -> bool:
    """Whether the reference could not mean a file, present or not, of any other source.

    `endings` counts the trailing parts of all the sources.
    """
    if reference == match.content_hash or reference.startswith(("/", "../")) or "://" in reference:
        return True
    parts = [part for part in reference.split("/") if part not in ("", ".")]
    folders = match.path.split("/")
    for depth in range(1, len(parts)):  # of the file under a source
        lead = "/".join(parts[:-depth])  # what the reference has of that source's own path
        if "/".join(folders[:-depth]) in endings and endings[lead] == 1:
            return True
    return False
