"""Bind each row's image references to the contents that they name, within one source."""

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
FirstRows = dict[str, int]  # references, each with the first row that has it
Contents = dict[str, str | None]  # by reference; None for a picture that is masked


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
    _own_sources: set[str] | None = field(default=None, init=False)  # those that have all the references so far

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
        cells = _first_rows(table["image"])
        joined = {cell: row for cell, row in cells.items() if pictures.SEPARATOR in cell}
        contents = self.contents(table, joined) if joined else {}  # a file's own name may have a | in it
        lists = {cell: pictures.split(cell) for cell in joined if cell not in contents}
        wanted: FirstRows = {}
        for cell, row in cells.items():
            for reference in lists.get(cell, (cell,)):
                wanted.setdefault(reference, row)
        contents |= self.contents(table, wanted)
        # A dump names all of a post's pictures, and many crawls fetch only the first.
        required = {lists.get(cell, (cell,))[0] for cell in cells} if table.picture_names else wanted
        missing = [name for name in wanted if name in required and name not in contents]
        if missing and self.missing_images == "error":
            raise InputError(
                f"{table.places[wanted[missing[0]]]}: the picture {missing[0]!r} {self.why_missing()} "
                f"({len(missing):,} of {len(wanted):,} pictures are missing). {self.remedy()}, "
                f"or pass --missing-images mask if they are dead links. {table.picture_names}".rstrip()
            )
        contents |= {cell: pictures.join(map(contents.get, references)) for cell, references in lists.items()}
        hashes = [contents.get(cell) for cell in table["image"]]
        return table.with_column(HASH_COLUMN, pa.array(hashes, pa.string()))

    def contents(self, table: Table, references: FirstRows) -> Contents:
        """Of those references that are found."""
        matches = self.matches(table, references)
        if self.root is None and len(self.sources) > 1:
            self._require_one_source(table, references, matches)
        best = {reference: found[0] for reference, found in matches.items()}
        return {name: match.content_hash if match.status == catalog.STORED else None for name, match in best.items()}

    def why_missing(self) -> str:
        where = f"from {self.root} into" if self.root else "into"
        cause = f"was never extracted {where} the store" if self.store else "needs a store, and there is none at"
        return f"{cause} {self.path}"

    def remedy(self) -> str:
        return "Run `pool5 extract --images DIR` on their crawl, name another --store"

    @property
    def has_root(self) -> bool:
        """Whether anything in the store is from the root, if one was given."""
        if self.root is None:
            return True
        root = location(self.root)
        return any(holds(source, root) or holds(root, source) for source in self.sources)

    def matches(self, table: Table, references: FirstRows) -> dict[str, list[Match]]:
        """The catalog's rows for those references that have any."""
        if not self.store or not references:
            return {}
        if not self.has_root:
            raise InputError(
                f"Nothing was extracted from {self.root}. Extract it, or give --images-root one of:{self._listed}"
            )
        try:
            found = self.store.matches(map(with_slashes, references), self.root)
        except AmbiguousReference as error:
            place = table.places[list(references.values())[error.index]]
            raise InputError(f"{place}: {error}\nOr name the table's own crawl with --images-root.") from None
        return {reference: matches for reference, matches in zip(references, found, strict=True) if matches}

    def _require_one_source(self, table: Table, rows: FirstRows, matches: Mapping[str, list[Match]]) -> None:
        """References that do not name their source must all be in one, whose kind of name no other source reuses."""
        assert self.store

        def refusal(reference: str, why: str) -> InputError:
            return InputError(
                f"{table.places[rows[reference]]}: the store has several sources, and {reference!r} does not say "
                f"which one it is from. {why}, so give --images-root the table's own:{self._listed}"
            )

        endings = sources.count_endings(self.sources)
        bare = [name for name in matches if not sources.names_its_source(with_slashes(name), matches[name][0], endings)]
        if not bare:
            return
        own = set(self.sources) if self._own_sources is None else self._own_sources
        for reference in bare:
            if not (own := own.intersection(match.source for match in matches[reference])):
                raise refusal(reference, "The table's earlier pictures are in another, and crawlers reuse names")
        self._own_sources = own
        names = list(map(with_slashes, bare))
        if reused := self.store.current_catalog().retrying(lambda now: sources.reused_name(now, own, names)):
            raise refusal(bare[0], f"They use names such as {reused!r} for different pictures")

    @property
    def _listed(self) -> str:
        return "".join(f"\n  {source}" for source in self.sources[:10])


def with_slashes(reference: str) -> str:
    return WINDOWS_SEPARATOR.sub("/", reference)


def _first_rows(column: list[str | None]) -> FirstRows:
    rows: FirstRows = {}
    for row, cell in enumerate(column):
        if cell:
            rows.setdefault(cell, row)
    return rows
