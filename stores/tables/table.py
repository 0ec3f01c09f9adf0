"""The Table class, which holds checked rows as Arrow columns."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores.tables import pictures
from stores.tables.places import Places
from stores.tables.possessees import first_mention
from stores.tables.schema import KINDS

HASH_COLUMN = "image_hash"
# These are keys of the Arrow metadata, which follows the rows into the store.
HOME_SERVER_KEY = b"pool5.home_server"
MAPPING_KEY = b"pool5_columns"

RowKey = tuple[Any, ...]  # a row's values in the key columns of its kind


class Table:
    """Holds posts, questions or pairs. `table["text"]` is a column as a list, and `"title" in table` tests for one."""

    def __init__(
        self,
        kind: str,
        arrow: pa.Table,
        places: Places | None = None,
        format: str = "table",
        attached: Mapping[str, Any] | None = None,
    ) -> None:
        self.kind = kind
        self.arrow = arrow
        self.places = places or Places.of_rows(f"the {kind} table", len(arrow))
        self.format = format  # the --format that it was read with
        self.attached = attached or {}  # by reference, the pictures that were given as bytes or PIL images
        self._cached_lists: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.arrow)

    def __contains__(self, column: str) -> bool:
        return column in self.arrow.column_names

    def __getitem__(self, column: str) -> list[Any]:
        if column not in self._cached_lists:
            values = self.arrow[column].to_pylist()
            # Imports with different columns leave nulls where a file had no such column.
            match KINDS[self.kind].columns.get(column):
                case "text":
                    values = [value or "" for value in values]
                case "users" | "categories":
                    values = [value or [] for value in values]
            self._cached_lists[column] = values
        return self._cached_lists[column]

    def take(self, indices: Sequence[int] | np.ndarray) -> "Table":
        rows = np.asarray(indices, dtype=np.int64)
        places = self.places.with_numbers(self.places.numbers[rows])
        self.arrow = self.arrow.combine_chunks()  # once, or Arrow joins the chunks on every take
        return Table(self.kind, self.arrow.take(rows), places, self.format, self.attached)

    def with_column(self, name: str, values: pa.Array | pa.ChunkedArray) -> "Table":
        """The table with this column last, in place of any that has the same name."""
        return self._with_arrow(self.without_column(name).arrow.append_column(name, values))

    def without_column(self, name: str) -> "Table":
        return self._with_arrow(self.arrow.drop_columns(name) if name in self else self.arrow)

    def without_pictures(self, contents: Collection[str]) -> "Table":
        """The table with the pictures that have these content hashes masked. A row keeps its other pictures."""
        if not contents or not self.has_images:
            return self
        hashes = [pictures.without(joined, contents) for joined in self.image_hashes]
        return self.with_column(HASH_COLUMN, pa.array(hashes, pa.string()))

    def with_metadata(self, mapping: Mapping[str, str], home_server: str | None) -> "Table":
        """The table with a record of how it was read."""
        metadata = {}
        if mapping:
            metadata[MAPPING_KEY] = json.dumps(mapping)
        if home_server:
            metadata[HOME_SERVER_KEY] = home_server
        return self._with_arrow(self.arrow.replace_schema_metadata(metadata or None))

    @property
    def mapping(self) -> dict[str, str]:
        """The `--column` pairs that the table was read with."""
        metadata = self.arrow.schema.metadata or {}
        return json.loads(metadata.get(MAPPING_KEY, "{}"))

    @property
    def ids(self) -> list[str]:
        return self[KINDS[self.kind].key[0]]

    def row_keys(self) -> list[RowKey]:
        """The key columns of each row, as written."""
        key_columns = [self._column_or_nulls(name) for name in KINDS[self.kind].key]
        return list(zip(*key_columns, strict=True))

    def normalised_keys(self) -> list[RowKey]:
        """Row keys that are equal when they mean the same: `Bike` with no start is `bike` at its first mention."""
        if self.kind != "pairs":
            return self.row_keys()
        keys: list[RowKey] = []
        for text, (post_id, possessee, start) in zip(self["text"], self.row_keys(), strict=True):
            if possessee and start is None:
                start = first_mention(text, possessee)
            keys.append((post_id, possessee.lower() if possessee else possessee, start))
        return keys

    @cached_property
    def times(self) -> np.ndarray | None:
        """Microseconds since 1970 in UTC. A row without a time counts as the oldest."""
        if not self.filled("created_at"):
            return None
        times = self.arrow["created_at"].cast(pa.int64())
        before_all = pc.min(times).as_py() - 1
        return times.fill_null(before_all).to_numpy()

    @property
    def is_dated(self) -> bool:
        """Whether the times put the rows in order: most rows have one, and they are not all the same."""
        if self.filled("created_at") <= len(self) / 2:
            return False
        return pc.count_distinct(self.arrow["created_at"]).as_py() > 1

    @property
    def image_hashes(self) -> list[str | None]:
        """Each row's picture as a content hash, or None where it has none that can be used. Several are joined by |."""
        return self._column_or_nulls(HASH_COLUMN)

    @property
    def has_images(self) -> bool:
        return self.filled(HASH_COLUMN) > 0

    def filled(self, column: str) -> int:
        """The number of rows with a value in this column."""
        if column not in self:
            return 0
        return len(self) - self.arrow[column].null_count

    def picture_counts(self) -> dict[str, int]:
        named = self.filled("image")
        usable = self.filled(HASH_COLUMN)
        return {
            "with a picture": usable,
            "without a picture": len(self) - named,
            "with a picture that is set aside or missing": named - usable,
        }

    def row_numbers(self) -> np.ndarray:
        """A 64-bit hash of each row's id and text, by which a model recognises the rows that it learned from."""
        rows = (f"{row_id}\0{text}".encode() for row_id, text in zip(self.ids, self["text"], strict=True))
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(self))
        return hashes.view(np.int64)

    def fingerprint(self) -> str:
        """A hash of the contents, whatever file format they came in."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.arrow.column_names):
            values = self.times.tolist() if name == "created_at" and self.times is not None else self[name]
            digest.update(ascii((name, values)).encode())
        return digest.hexdigest()

    def _with_arrow(self, arrow: pa.Table) -> "Table":
        """The same rows with other columns."""
        return Table(self.kind, arrow, self.places, self.format, self.attached)

    def _column_or_nulls(self, column: str) -> list[Any]:
        return self[column] if column in self else [None] * len(self)


def home_server_in(schema: pa.Schema) -> str | None:
    """The Mastodon server that `Table.with_metadata` recorded."""
    metadata = schema.metadata or {}
    return metadata.get(HOME_SERVER_KEY, b"").decode() or None


def describe_pictures(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {description}" for description, count in counts.items() if count)
