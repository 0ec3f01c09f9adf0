"""The cells that name a row's pictures. `image` holds references and `image_hash` content hashes, joined by |."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from stores.keys import content_hash
from stores.tables import cells

SEPARATOR = "|"
MOST_PICTURES = 100  # of one row


def split(joined: str | None) -> list[str]:
    """The distinct references or hashes in one cell."""
    values = map(str.strip, (joined or "").split(SEPARATOR))
    return cells.distinct(values)


def join(values: Iterable[str | None]) -> str | None:
    return SEPARATOR.join(cells.distinct(values)) or None


def distinct(column: Iterable[str | None]) -> list[str]:
    """Each content hash in these cells, once."""
    hashes = (value for joined in column if joined for value in joined.split(SEPARATOR))
    return list(dict.fromkeys(hashes))


def without(joined: str | None, unwanted: Collection[str]) -> str | None:
    if not joined or not unwanted:
        return joined
    return join(value for value in joined.split(SEPARATOR) if value not in unwanted)


class ImageCellParser:
    """Cleans the cells of an `image` column, and collects the pictures that they hold as bytes or as PIL images."""

    def __init__(self) -> None:
        self.attached: dict[str, bytes | Image.Image] = {}  # by the reference that takes their place in the cell

    def parse(self, cell: Any) -> str | None:
        is_one_reference = isinstance(cell, str) and SEPARATOR not in cell and "[" not in cell
        if is_one_reference or cell is None:  # as nearly all cells are
            return cells.word(cell)
        joined = join(self._reference(picture) for picture in _pictures_in(cell))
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
            return self._attach(content_hash(data), data)
        if isinstance(picture, Image.Image):
            return self._attach(f"<PIL image at {id(picture):#x}>", picture)
        if hasattr(picture, "read"):
            raise ValueError("expected a picture, found an open file. Give its bytes, as file.read() does")
        return cells.word(picture)

    def _attach(self, reference: str, picture: bytes | Image.Image) -> str:
        self.attached[reference] = picture
        return reference


def _pictures_in(cell: Any) -> Iterable[Any]:
    """The items of a cell that is a list. Text joined by | stays whole, as a file's name may have a | in it."""
    if isinstance(cell, str):
        is_printed_list = cells.QUOTED_LIST_START.match(cell) or cell.strip() == "[]"
        return cells.items(cell) if is_printed_list else [cell]
    if isinstance(cell, np.ndarray) and cell.size and cell.dtype.kind not in "OU":  # neither objects nor strings
        raise ValueError("expected a picture, found an array of numbers. Give PIL.Image.fromarray(array)")
    return cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
