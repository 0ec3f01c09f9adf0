"""A row's pictures. Its `image` holds their references, and once bound its `image_hash` their contents, joined by |."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from stores.keys import content_hash
from stores.tables import cells

SEPARATOR = "|"
MOST_PICTURES = 100  # of one row


def split(joined: str | None) -> list[str]:
    """The distinct references or hashes in one cell."""
    return list(dict.fromkeys(filter(None, map(str.strip, (joined or "").split(SEPARATOR)))))


def join(values: Iterable[str | None]) -> str | None:
    return SEPARATOR.join(dict.fromkeys(filter(None, values))) or None


def distinct(column: Iterable[str | None]) -> list[str]:
    """Each content that these cells hold, once."""
    return list(dict.fromkeys(value for joined in column if joined for value in joined.split(SEPARATOR)))


def without(joined: str | None, unwanted: Collection[str]) -> str | None:
    if not joined or not unwanted:
        return joined
    return join(value for value in joined.split(SEPARATOR) if value not in unwanted)


@dataclass
class ImageCells:
    """Reads the `image` column. A picture that a cell holds itself is given a reference, and kept in `attached`."""

    attached: dict[str, bytes | Image.Image] = field(default_factory=dict)

    def parse(self, cell: Any) -> str | None:
        if cell is None or (isinstance(cell, str) and SEPARATOR not in cell and "[" not in cell):  # as nearly all are
            return cells.word(cell)
        if isinstance(cell, str) and (cells.QUOTED_LIST.match(cell) or cell.strip() == "[]"):
            cell = cells.items(cell)
        if isinstance(cell, np.ndarray) and cell.dtype.kind not in "OU" and cell.size:
            raise ValueError("expected a picture, found an array of numbers. Give PIL.Image.fromarray(array)")
        joined = join(map(self._reference, cell if isinstance(cell, list | tuple | np.ndarray) else [cell]))
        if not joined or not joined.strip(f"{SEPARATOR} "):
            return None
        if joined.count(SEPARATOR) >= MOST_PICTURES:
            raise ValueError(f"a row can have {MOST_PICTURES} pictures at most. Leave some out")
        return joined

    def _reference(self, picture: Any) -> str | None:
        if picture is None or isinstance(picture, str):
            return cells.word(picture)
        if isinstance(picture, Mapping) and picture.keys() == {"bytes", "path"}:  # as Hugging Face writes one
            return self._reference(picture["bytes"] or picture["path"])
        if isinstance(picture, bytes | bytearray | memoryview):
            data = bytes(picture)
            self.attached[reference := content_hash(data)] = data
        elif isinstance(picture, Image.Image):
            self.attached[reference := f"<PIL image at {id(picture):#x}>"] = picture
        elif hasattr(picture, "read"):
            raise ValueError("expected a picture, found an open file. Give its bytes, as file.read() does")
        else:
            return cells.word(picture)
        return reference
