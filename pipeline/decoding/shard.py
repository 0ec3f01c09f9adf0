"""A worker process's side of a shard: it has the pictures decoded, and asks the feeding process for their features."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Protocol

import numpy as np
from PIL import Image

from pipeline.decoding import libjpeg, pillow, proof
from pipeline.decoding.batch import DaliInput, batches, pack
from pipeline.decoding.screen import screen
from pipeline.decoding.shared import Inputs, Setup, Slot
from pipeline.items import File, Item
from stores.catalog import STORED
from stores.keys import content_hash

Features = dict[str, tuple[list[Item], list[np.ndarray]]]  # by set: its items, and their rows (and scales)
DecoderGuard = Callable[[Item], AbstractContextManager]  # surrounds a decoder's work, and refuses the item if it fails


class Device(Protocol):
    """The two requests that the feeding process answers."""

    def decode(self, entries: np.ndarray) -> np.ndarray:
        """Decode the JPEGs in shared memory, which are given as `batch.ENTRY`. Returns whether each was decoded."""

    def compute(self, decoded_here: np.ndarray, rows: dict[str, np.ndarray]) -> int:
        """Run each feature set's network on its rows. Returns the number of the slot that holds the features."""


class Shard:
    """Collects up to `setup.shard_rows` pictures. One that cannot be decoded is refused, and its row stays unused."""

    def __init__(self, device: Device, setup: Setup, inputs: Inputs, slots: list[Slot], guard: DecoderGuard) -> None:
        self.items: list[Item] = []  # by row
        self.decoded_here: list[int] = []  # the rows that this process decoded, in the order of `inputs.pictures`
        self._device = device
        self._setup = setup
        self._inputs = inputs
        self._slots = slots
        self._guard = guard

    @property
    def room(self) -> int:
        return self._setup.shard_rows - len(self.items)

    def add(self, items: Sequence[Item]) -> None:
        """Decode these items, and drop their bytes."""
        items_by_row = dict(enumerate(items, start=len(self.items)))
        self.items += items
        decoded_by_dali = self._decode_with_dali(items_by_row)
        for row, item in items_by_row.items():
            if row not in decoded_by_dali and item.status == STORED:
                with self._guard(item):
                    self._keep_squares(row, pillow.resized(item.data, item.header, self._setup.sides))
            item.drop_bytes()

    def add_image(self, item: Item, image: Image.Image) -> None:
        """Add an item that has a picture in place of a file's bytes."""
        row = len(self.items)
        self.items.append(item)
        with self._guard(item):
            self._keep_squares(row, pillow.resized_image(image, self._setup.sides))

    def try_dali(self, item: Item) -> None:
        """Decode this item alone and drop the result, to see whether the feeding process survives it."""
        self._decode_with_dali({len(self.items): item})

    def compute(self) -> Features:
        """The features that the decoded items need. They lie in shared memory, and last until the slot is released."""
        decoded_rows = [row for row, item in enumerate(self.items) if item.status == STORED]
        rows_by_set = {}
        for name in self._setup.specs:
            rows = [row for row in decoded_rows if name in self.items[row].needs]
            if rows:
                rows_by_set[name] = rows
        request = {name: np.array(rows) for name, rows in rows_by_set.items()}
        slot = self._slots[self._device.compute(np.array(self.decoded_here, np.int64), request)]

        features: Features = {}
        for name, rows in rows_by_set.items():
            items = [self.items[row] for row in rows]
            arrays = [array[: len(rows)] for array in slot[name]]
            features[name] = (items, arrays)
        return features

    def _decode_with_dali(self, items_by_row: dict[int, Item]) -> set[int]:
        """Returns the rows that now hold a picture which is known to be whole."""
        inputs = []
        for row, item in items_by_row.items():
            if dali_input := self._prepare_for_dali(row, item):
                inputs.append(dali_input)
        whole_rows = self._send(inputs)

        side = max(self._setup.sides)
        second_pass = []
        for row, jpeg, prepared in inputs:
            if prepared.digit_count and row in whole_rows and proof.extra_row_tints_picture(jpeg, side):
                whole_rows.remove(row)
                second_pass.append(DaliInput(row, jpeg, proof.without_extra_row(jpeg)))
        return whole_rows | self._send(second_pass)

    def _prepare_for_dali(self, row: int, item: Item) -> DaliInput | None:
        """None for a picture that DALI does not take, and for one that libjpeg's check refuses."""
        jpeg = item.header.plain
        if jpeg is None or not self._setup.gives_dali(jpeg.progressive):
            return None
        prepared = None if jpeg.progressive else proof.with_extra_row(jpeg, str(item.content_hash))
        if prepared:
            return DaliInput(row, jpeg, prepared)
        with self._guard(item):
            if not proof.markers_show_it_whole(jpeg):
                libjpeg.check(jpeg)
        return DaliInput(row, jpeg, proof.without_extra_row(jpeg)) if item.status == STORED else None

    def _send(self, inputs: list[DaliInput]) -> set[int]:
        """Have DALI decode these files. Returns the rows of those that it decoded and that show their number."""
        whole_rows: set[int] = set()
        for progressive in (False, True):  # apart, as only baseline files go to a GPU's JPEG engine
            alike = [one for one in inputs if one.jpeg.progressive == progressive]
            for batch in batches(alike, self._setup.sides):
                entries = pack(batch, self._inputs.jpegs)
                is_decoded = self._device.decode(entries)
                strips = self._inputs.strips[: len(batch)]
                is_whole = is_decoded & proof.spelled(strips, [one.prepared for one in batch])
                whole_rows.update(one.row for one in compress(batch, is_whole))
        return whole_rows

    def _keep_squares(self, row: int, squares: list[np.ndarray]) -> None:
        for side, square in zip(self._setup.sides, squares, strict=True):
            self._inputs.pictures[side][len(self.decoded_here)] = square
        self.decoded_here.append(row)


def item_in_memory(needs: tuple[str, ...], data: bytes = b"") -> Item:
    """An item for a picture that is in no crawl. Its bytes, if it has any, are screened."""
    file = File(source="", path="", size=len(data), mtime=0, stamp=0)
    item = Item(file, file.path, file.size, data, needs=needs)
    if data:
        item.header = screen(data)
        item.content_hash = content_hash(data)
    return item
