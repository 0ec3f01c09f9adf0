"""A checked table, held as Arrow columns."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores.tables import pictures
from stores.tables.possessees import first_mention
from stores.tables.schema import KINDS

HASH_COLUMN = "image_hash"
HOME_SERVER_KEY = b"pool5.home_server"
MAPPING_KEY = b"pool5_columns"  # in the Arrow metadata, so that it follows the rows into the store


class Table:
    """Rows of one kind. `table["text"]` is a column as a list; `"title" in table` tests for one."""

    def __init__(
        self,
        kind: str,
        arrow: pa.Table,
        places: "Places | None" = None,
        picture_names: str = "",
        attached: Mapping[str, Any] | None = None,
    ) -> None:
        self.kind = kind
        self.attached = attached or {}  # by reference, the pictures that were given as bytes or PIL images
        self.picture_names = picture_names  # for a dump, a sentence on the file names that its pictures must have
        self.arrow = arrow
        self.places = places or Places(f"the {kind} table", "row", np.arange(1, len(arrow) + 1))
        self._lists: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.arrow)

    def __contains__(self, column: str) -> bool:
        return column in self.arrow.column_names

    def __getitem__(self, column: str) -> list[Any]:
        if column not in self._lists:
            values = self.arrow[column].to_pylist()
            # Imports with different columns leave nulls where a file had no such column.
            match KINDS[self.kind].columns.get(column):
                case "text":
                    values = [value or "" for value in values]
                case "users" | "categories":
                    values = [value or [] for value in values]
            self._lists[column] = values
        return self._lists[column]

    def take(self, indices: Sequence[int] | np.ndarray) -> "Table":
        rows = np.asarray(indices, dtype=np.int64)
        numbers = self.places.numbers[rows]
        self.arrow = self.arrow.combine_chunks()  # once, or Arrow joins the chunks on every take
        places = Places(self.places.name, self.places.unit, numbers)
        return Table(self.kind, self.arrow.take(rows), places, attached=self.attached)

    def with_column(self, name: str, values: pa.Array | pa.ChunkedArray) -> "Table":
        others = self.without_column(name).arrow
        return Table(self.kind, others.append_column(name, values), self.places, attached=self.attached)

    def without_column(self, name: str) -> "Table":
        others = self.arrow.drop_columns(name) if name in self else self.arrow
        return Table(self.kind, others, self.places, attached=self.attached)

    def without_pictures(self, contents: Collection[str]) -> "Table":
        """With these contents masked. A row keeps its other pictures."""
        if not contents or not self.has_images:
            return self
        hashes = [pictures.without(joined, contents) for joined in self.image_hashes]
        return self.with_column(HASH_COLUMN, pa.array(hashes, pa.string()))

    @property
    def mapping(self) -> dict[str, str]:
        """The `--column` pairs that the table was read with."""
        return json.loads((self.arrow.schema.metadata or {}).get(MAPPING_KEY, "{}"))

    @property
    def ids(self) -> list[str]:
        return self[KINDS[self.kind].key[0]]

    def row_keys(self) -> list[tuple[Any, ...]]:
        """The key columns of each row, as written."""
        return list(zip(*(self._optional(name) for name in KINDS[self.kind].key), strict=True))

    def identities(self) -> list[tuple[Any, ...]]:
        """Row keys that are equal when they mean the same: `Bike` with no start is `bike` at its first mention."""
        if self.kind != "pairs":
            return self.row_keys()
        return [
            (post, name and name.lower(), first_mention(text, name) if name and start is None else start)
            for text, (post, name, start) in zip(self["text"], self.row_keys(), strict=True)
        ]

    @cached_property
    def times(self) -> np.ndarray | None:
        """Microseconds since 1970 in UTC. A row without a time counts as the oldest."""
        if not self.filled("created_at"):
            return None
        times = self.arrow["created_at"].cast(pa.int64())
        return times.fill_null(pc.min(times).as_py() - 1).to_numpy()

    @property
    def is_dated(self) -> bool:
        """Whether the times put the rows in order: most rows have one, and they are not all the same."""
        if self.times is None or 2 * self.filled("created_at") <= len(self):
            return False
        return pc.count_distinct(self.arrow["created_at"]).as_py() > 1

    @property
    def image_hashes(self) -> list[str | None]:
        """Each row's picture as a content hash, or None where it has none that can be used. Several are joined by |."""
        return self._optional(HASH_COLUMN)

    @property
    def has_images(self) -> bool:
        return self.filled(HASH_COLUMN) > 0

    def filled(self, column: str) -> int:
        """The number of rows with a value in this column."""
        return len(self) - self.arrow[column].null_count if column in self else 0

    def picture_counts(self) -> dict[str, int]:
        named, usable = self.filled("image"), self.filled(HASH_COLUMN)
        return {
            "with a picture": usable,
            "without a picture": len(self) - named,
            "with a picture that is set aside or missing": named - usable,
        }

    def row_numbers(self) -> np.ndarray:
        """A 64-bit number for each row's id and text, by which a model knows the rows it learned from."""
        rows = (f"{name}\0{text}".encode() for name, text in zip(self.ids, self["text"], strict=True))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(self)).view(np.int64)

    def fingerprint(self) -> str:
        """A hash of the contents, whatever file format they came in."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.arrow.column_names):
            values = self.times.tolist() if name == "created_at" and self.times is not None else None
            digest.update(ascii((name, values or self[name])).encode())
        return digest.hexdigest()

    def _optional(self, column: str) -> list[Any]:
        return self[column] if column in self else [None] * len(self)


class Places:
    """Where each row came from, for messages: `places[3]` is "posts.csv, line 5".

    A negative number is that of a row which came before the file's, in a table that the file was added to.
    """

    def __init__(self, name: str, unit: str, numbers: Sequence[int] | np.ndarray) -> None:
        self.name = name
        self.unit = unit
        self.numbers = np.asarray(numbers, np.int64)

    def __getitem__(self, row: int) -> str:
        number = self.numbers[row]
        return f"the earlier table, row {-number}" if number < 0 else f"{self.name}, {self.unit} {number}"


def reading_metadata(mapping: Mapping[str, str], home_server: str | None) -> dict[bytes, str] | None:
    """How a table was read, for its schema to keep."""
    values = {MAPPING_KEY: json.dumps(mapping) if mapping else None, HOME_SERVER_KEY: home_server}
    return {key: value for key, value in values.items() if value} or None


def home_server_in(schema: pa.Schema) -> str | None:
    return (schema.metadata or {}).get(HOME_SERVER_KEY, b"").decode() or None


def describe_pictures(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
