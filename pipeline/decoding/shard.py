"""A worker process's side of a shard: it gathers the pictures on the device, and asks for their features."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Protocol

import numpy as np
from PIL import Image

from pipeline.decoding import libjpeg, pillow, proof
from pipeline.decoding.batch import Candidate, batches, pack
from pipeline.decoding.jpeg import Jpeg
from pipeline.decoding.screen import screen
from pipeline.decoding.shared import Inputs, Setup, Slot
from pipeline.items import File, Item
from stores.catalog import STORED
from stores.keys import content_hash

Features = dict[str, tuple[list[Item], list[np.ndarray]]]  # by set: its items, and their rows (and scales)
Guard = Callable[[Item], AbstractContextManager]  # around a decoder's work on an item, which it refuses if that fails


class Device(Protocol):
    """The two requests that the feeding process answers. See `networks.lane.Lane`."""

    def decode(self, entries: np.ndarray) -> np.ndarray: ...

    def compute(self, decoded_here: np.ndarray, rows: dict[str, np.ndarray]) -> int: ...


class Shard:
    """Up to `setup.shard_rows` images. One that cannot be decoded is refused, and its row stays unused."""

    def __init__(self, device: Device, setup: Setup, inputs: Inputs, slots: list[Slot], guard: Guard) -> None:
        self._device, self._setup, self._guard = device, setup, guard
        self._inputs, self._slots = inputs, slots
        self.items: list[Item] = []
        self.decoded_here: list[int] = []  # the rows of the pictures in shared memory

    @property
    def room(self) -> int:
        return self._setup.shard_rows - len(self.items)

    def add(self, items: Sequence[Item]) -> None:
        """Decode these items, which then let go of their bytes."""
        by_row = dict(enumerate(items, len(self.items)))
        self.items += items
        done = self._decode_with_dali(by_row)
        for row, item in by_row.items():
            if row not in done and item.status == STORED:
                self._decode_here(row, item)
            item.drop_bytes()

    def add_image(self, item: Item, image: Image.Image) -> None:
        """Add an item that has a picture in place of a file's bytes."""
        self.items.append(item)
        with self._guard(item):
            self._keep(len(self.items) - 1, pillow.resized_image(image, self._setup.sides))

    def try_dali(self, item: Item) -> None:
        """Decode this item alone and drop the result, to see whether the feeding process survives it."""
        self._decode_with_dali({len(self.items): item})

    def compute(self) -> Features:
        """The arrays lie in shared memory, and last until the lane is released."""
        sound = [row for row, item in enumerate(self.items) if item.status == STORED]
        wanted = {name: [row for row in sound if name in self.items[row].needs] for name in self._setup.specs}
        rows = {name: np.array(some) for name, some in wanted.items() if some}
        slot = self._device.compute(np.array(self.decoded_here, np.int64), rows)
        features: Features = {}
        for name, some in rows.items():
            arrays = [array[: len(some)] for array in self._slots[slot][name]]
            features[name] = [self.items[row] for row in wanted[name]], arrays
        return features

    def _decode_with_dali(self, by_row: dict[int, Item]) -> set[int]:
        """The rows that now hold a picture which is known to be whole."""
        candidates = [candidate for row, item in by_row.items() if (candidate := self._candidate(row, item))]
        done = self._send(candidates)
        side = max(self._setup.sides)
        tinted = [
            Candidate(row, jpeg, proof.as_it_is(jpeg))
            for row, jpeg, file in candidates
            if file.digits and row in done and proof.tints_the_picture(jpeg, side)
        ]
        return done - {candidate.row for candidate in tinted} | self._send(tinted)

    def _send(self, candidates: list[Candidate]) -> set[int]:
        done: set[int] = set()
        for progressive in (False, True):  # apart, as only baseline files go to a GPU's JPEG engine
            alike = [candidate for candidate in candidates if candidate.jpeg.progressive == progressive]
            for batch in batches(alike, self._setup.sides):
                decoded = self._device.decode(pack(batch, self._inputs.jpegs))
                whole = decoded & proof.spelled(
                    self._inputs.strips[: len(batch)], [candidate.file for candidate in batch]
                )
                done.update(candidate.row for candidate in compress(batch, whole))
        return done

    def _candidate(self, row: int, item: Item) -> Candidate | None:
        jpeg = item.header.plain
        if jpeg is None or not self._setup.gives_dali(jpeg.progressive):
            return None
        if not jpeg.progressive and (longer := proof.with_extra_row(jpeg, str(item.content_hash))):
            return Candidate(row, jpeg, longer)
        with self._guard(item):
            if not _markers_vouch_for(jpeg):
                libjpeg.check(jpeg)
        return Candidate(row, jpeg, proof.as_it_is(jpeg)) if item.status == STORED else None

    def _decode_here(self, row: int, item: Item) -> None:
        with self._guard(item):
            self._keep(row, pillow.resized(item.data, item.header, self._setup.sides))

    def _keep(self, row: int, squares: list[np.ndarray]) -> None:
        for side, square in zip(self._setup.sides, squares, strict=True):
            self._inputs.pictures[side][len(self.decoded_here)] = square
        self.decoded_here.append(row)


def item_in_memory(needs: tuple[str, ...], data: bytes = b"") -> Item:
    """One that no crawl holds. Its bytes, if it has any, are screened."""
    item = Item(File("", "", len(data), 0, 0), "", len(data), data, needs=needs)
    if data:
        item.header, item.content_hash = screen(data), content_hash(data)
    return item


def _markers_vouch_for(jpeg: Jpeg) -> bool:
    """Whether a file that has no extra row can do without a check of all its blocks."""
    coded_bits = 8 * (jpeg.scans[-1].end - jpeg.scans[0].start)
    if jpeg.may_have_a_hole() or coded_bits < jpeg.width * jpeg.height // 64:  # each block takes at least a bit
        return False
    return jpeg.progressive or (jpeg.restart_interval > 0 and proof.has_every_interval(jpeg))
