"""Binds a table to a store: each image reference is looked up, and its content hash is added to the row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from stores import catalog, manifest
from stores.catalog.reader import Match
from stores.errors import AmbiguousReference, InputError
from stores.files import StrPath
from stores.names import holds
from stores.references import location
from stores.store import FeatureStore
from stores.tables import pictures, sources
from stores.tables.table import HASH_COLUMN, Table

WINDOWS_SEPARATOR = re.compile(r"\\(?!x[0-9a-f]{2})")  # \xNN is an escaped byte of a name
MOST_SOURCES_SHOWN = 10
# For each format of dump, what the user is told when a picture is missing.
DUMP_ADVICE = {
    "twitter": (
        "Each picture is looked for under the file name in its URL, such as AbC.jpg, and not under its tweet's id. "
        'gallery-dl gives those names with --filename "{filename}.{extension}".'
    ),
    "stackexchange": "Each picture is looked for under the file name in its URL.",
}

FirstRows = dict[str, int]  # for each reference, the first row that has it
Contents = dict[str, str | None]  # for each reference, its content hash, or None if the picture is masked


def bind_images(
    table: Table, store: StrPath = "store", images_root: StrPath | None = None, missing_images: str = "error"
) -> Table:
    """The table with its `image_hashes`. A picture that was set aside is masked.

    One that the store has never seen is an error, unless `missing_images` is "mask".
    """
    return Binder(store, images_root, missing_images).bind(table)


@dataclass
class Binder:
    """Binds one table, whole or part by part. It remembers the earlier parts' source, as all must have the same."""

    path: StrPath  # of the store, which is opened only if the table names a picture
    root: StrPath | None  # --images-root
    missing_images: str
    _possible_sources: set[str] | None = field(default=None, init=False)  # those that have all references so far

    def __post_init__(self) -> None:
        if self.missing_images not in ("error", "mask"):
            raise InputError(f"missing_images is {self.missing_images!r}. Use error or mask.")

    @cached_property
    def store(self) -> FeatureStore | None:
        manifest_file = manifest.locate(self.path) / manifest.FILE
        return FeatureStore(self.path) if manifest_file.exists() else None

    @cached_property
    def sources(self) -> list[str]:
        return self.store.sources() if self.store else []

    def bind(self, table: Table) -> Table:
        if HASH_COLUMN in table or not table.filled("image"):
            return table
        cells = _first_rows(table["image"])

        # A cell with a | is a list of references, unless it is one file's name as a whole.
        cells_with_separator = {cell: row for cell, row in cells.items() if pictures.SEPARATOR in cell}
        contents = self.contents(table, cells_with_separator) if cells_with_separator else {}
        lists = {cell: pictures.split(cell) for cell in cells_with_separator if cell not in contents}

        references: FirstRows = {}
        for cell, row in cells.items():
            for reference in lists.get(cell, [cell]):
                references.setdefault(reference, row)
        contents |= self.contents(table, references)

        missing = [reference for reference in references if reference not in contents]
        if table.format in DUMP_ADVICE:  # a dump names all of a post's pictures, and many crawls fetch only the first
            first_pictures = {lists[cell][0] if cell in lists else cell for cell in cells}
            missing = [reference for reference in missing if reference in first_pictures]
        if missing and self.missing_images == "error":
            raise self._missing_pictures_error(table, references, missing)

        for cell, listed in lists.items():
            contents[cell] = pictures.join(contents.get(reference) for reference in listed)
        hashes = [contents.get(cell) for cell in table["image"]]
        return table.with_column(HASH_COLUMN, pa.array(hashes, pa.string()))

    def contents(self, table: Table, references: FirstRows) -> Contents:
        """Look up the references. Those that the store has never seen are left out of the result."""
        matches = self.matches(table, references)
        if self.root is None and len(self.sources) > 1:
            self._require_one_source(table, references, matches)
        contents: Contents = {}
        for reference, found in matches.items():
            best = found[0]
            contents[reference] = best.content_hash if best.status == catalog.STORED else None
        return contents

    def matches(self, table: Table, references: FirstRows) -> dict[str, list[Match]]:
        """The catalog's rows for those references that have any."""
        if not self.store or not references:
            return {}
        if not self.has_root:
            raise InputError(
                f"Nothing was extracted from {self.root}. Extract it, or give --images-root one of:{self._source_list}"
            )
        try:
            found = self.store.matches(map(with_slashes, references), self.root)
        except AmbiguousReference as error:
            row = list(references.values())[error.index]
            raise InputError(
                f"{table.places[row]}: {error}\nOr name the table's own crawl with --images-root."
            ) from None
        return {reference: matches for reference, matches in zip(references, found, strict=True) if matches}

    @property
    def has_root(self) -> bool:
        """Whether anything in the store is from the root, if one was given."""
        if self.root is None:
            return True
        root = location(self.root)
        return any(holds(source, root) or holds(root, source) for source in self.sources)

    def why_missing(self) -> str:
        """The part of the error message that follows a missing picture's name."""
        if not self.store:
            return f"needs a store, and there is none at {self.path}"
        if self.root:
            return f"was never extracted from {self.root} into the store {self.path}"
        return f"was never extracted into the store {self.path}"

    def remedy(self) -> str:
        """The part of that message which says what to do."""
        return "Run `pool5 extract --images DIR` on their crawl, name another --store"

    def _missing_pictures_error(self, table: Table, references: FirstRows, missing: list[str]) -> InputError:
        message = (
            f"{table.places[references[missing[0]]]}: the picture {missing[0]!r} {self.why_missing()} "
            f"({len(missing):,} of {len(references):,} pictures are missing). {self.remedy()}, "
            "or pass --missing-images mask if they are dead links."
        )
        if table.format in DUMP_ADVICE:
            message += f" {DUMP_ADVICE[table.format]}"
        return InputError(message)

    def _require_one_source(self, table: Table, rows: FirstRows, matches: Mapping[str, list[Match]]) -> None:
        """References that do not name their source must all be in one, and no other source may reuse such names."""
        assert self.store

        def unclear_source_error(reference: str, reason: str) -> InputError:
            return InputError(
                f"{table.places[rows[reference]]}: the store has several sources, and {reference!r} does not say "
                f"which one it is from. {reason}, so give --images-root the table's own:{self._source_list}"
            )

        endings = sources.count_endings(self.sources)
        short_references = [
            reference
            for reference, found in matches.items()
            if not sources.names_its_source(with_slashes(reference), found[0], endings)
        ]
        if not short_references:
            return

        possible = set(self.sources) if self._possible_sources is None else self._possible_sources
        for reference in short_references:
            possible = possible.intersection(match.source for match in matches[reference])
            if not possible:
                reason = "The table's earlier pictures are in another, and crawlers reuse names"
                raise unclear_source_error(reference, reason)
        self._possible_sources = possible

        names = [with_slashes(reference) for reference in short_references]
        reused = self.store.current_catalog().retrying(lambda current: sources.reused_name(current, possible, names))
        if reused:
            raise unclear_source_error(short_references[0], f"They use names such as {reused!r} for different pictures")

    @property
    def _source_list(self) -> str:
        return "".join(f"\n  {source}" for source in self.sources[:MOST_SOURCES_SHOWN])


def with_slashes(reference: str) -> str:
    return WINDOWS_SEPARATOR.sub("/", reference)


def _first_rows(column: list[str | None]) -> FirstRows:
    rows: FirstRows = {}
    for row, cell in enumerate(column):
        if cell:
            rows.setdefault(cell, row)
    return rows
