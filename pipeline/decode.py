"""A shard's images to upright square pictures: plain JPEGs by DALI, the rest by Pillow, side by side."""

import io
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch
from PIL import Image

from pipeline import careful, exif, jpeg
from pipeline.items import Item, Refusal
from stores.errors import Pool5Error

BATCH_PIXELS = 200_000_000  # decoded at full size at once, which bounds DALI's memory


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


class Decoder:
    """Safe to call from several threads."""

    def __init__(self, device: torch.device, sides: Sequence[int], cores: int) -> None:
        self.device, self.sides = device, list(sides)
        self._pillow = ThreadPoolExecutor(cores, "pillow")
        # Progressive JPEGs are slow and need every core, so they queue apart from those that the hardware takes.
        self._pipelines: dict[bool, queue.LifoQueue] = {}
        if not has_dali():
            self.name = "Pillow (DALI is not installed; it is built for Linux only)"
            return
        from pipeline.dali import BATCH, Dali

        self._batch = BATCH
        gpu = device.type == "cuda"
        self.name = f"DALI on the {'GPU' if gpu else 'CPU'}, and Pillow for all but plain JPEGs"
        self._pipelines = {False: queue.LifoQueue(), True: queue.LifoQueue()}
        for progressive, pipelines in self._pipelines.items():
            for _ in range(2 if gpu else 1):
                pipelines.put(Dali(device, sides, min(cores, 4) if gpu and not progressive else cores))

    def try_out(self) -> None:
        """Fail now if DALI cannot decode anything, so that files are not blamed for it later."""
        if self._pipelines:
            from pipeline.dali import BatchFailed

            Image.linear_gradient("L").convert("RGB").save(buffer := io.BytesIO(), "JPEG")
            try:
                with ThreadPoolExecutor() as pool:  # the hardware's pipelines are always needed: build them all now
                    list(
                        pool.map(
                            lambda dali: dali([buffer.getvalue()], [(256, 256)]), list(self._pipelines[False].queue)
                        )
                    )
            except BatchFailed as error:
                raise Pool5Error(f"DALI does not work on {self.device}: {error}") from error

    def close(self) -> None:
        self._pillow.shutdown(cancel_futures=True)
        self._pipelines.clear()

    def __call__(self, items: Sequence[Item]) -> dict[int, torch.Tensor]:
        """For each side, uint8 (n, side, side, 3). An item that cannot be decoded is refused, and its row is junk."""
        out = {s: torch.empty(len(items), s, s, 3, dtype=torch.uint8, device=self.device) for s in self.sides}
        plain = [row for row, item in enumerate(items) if self._pipelines and item.header.plain]
        others = sorted({*range(len(items))} - {*plain})
        slow = {row: self._pillow.submit(self._careful, items[row]) for row in others}
        # Where a JPEG's data runs out before its end marker, the hardware fills in an earlier picture's pixels.
        # Only counting its blocks can tell, which the otherwise idle cores do meanwhile.
        baseline = [items[row] for row in plain if not items[row].header.progressive]
        checks = [self._pillow.submit(_check, baseline[at : at + 32]) for at in range(0, len(baseline), 32)]
        for progressive in (False, True):
            rows = [row for row in plain if items[row].header.progressive == progressive]
            for batch in self._batches(items, rows):
                for row in self._fast(items, batch, out):
                    slow[row] = self._pillow.submit(self._careful, items[row])
        decoded = {row: pictures for row, future in slow.items() if (pictures := future.result())}
        for item, refusal in chain.from_iterable(check.result() for check in checks):
            item.refuse(refusal)
        if decoded:
            for place, side in enumerate(self.sides):
                stacked = np.stack([pictures[place] for pictures in decoded.values()])
                out[side][list(decoded)] = torch.from_numpy(stacked).to(self.device)
        return out

    def _careful(self, item: Item) -> list[np.ndarray]:
        try:
            return careful.resized(item.data, item.header, self.sides)
        except Refusal as refusal:
            item.refuse(refusal)
            return []

    def _batches(self, items: Sequence[Item], rows: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        pixels = 0
        for row in rows:
            area = items[row].header.width * items[row].header.height
            if len(batch) == self._batch or pixels + area > BATCH_PIXELS:
                yield batch
                batch, pixels = [], 0
            batch.append(row)
            pixels += area
        if batch:
            yield batch

    def _dali(self, items: list[Item]) -> list[torch.Tensor]:
        pipelines = self._pipelines[items[0].header.progressive]
        pipeline = pipelines.get()
        try:
            return pipeline([item.data for item in items], [(item.header.width, item.header.height) for item in items])
        finally:
            pipelines.put(pipeline)

    def _fast(self, items: Sequence[Item], rows: list[int], out: dict[int, torch.Tensor]) -> list[int]:
        """Decode these rows into `out`, and return those that Pillow must look at instead."""
        from pipeline.dali import BatchFailed

        try:
            decoded = self._dali([items[row] for row in rows])
        except BatchFailed:
            # The sound ones must still go through DALI, or a neighbour would change their pixels.
            if len(rows) == 1:
                return rows
            middle = len(rows) // 2
            return self._fast(items, rows[:middle], out) + self._fast(items, rows[middle:], out)
        for side, pictures in zip(self.sides, decoded, strict=True):
            for orientation in {items[row].header.orientation for row in rows} - {1}:
                turned = [place for place, row in enumerate(rows) if items[row].header.orientation == orientation]
                swap, *mirrors = exif.UPRIGHT[orientation]
                some = pictures[turned].transpose(1, 2) if swap else pictures[turned]
                pictures[turned] = some.flip([axis for axis, wanted in enumerate(mirrors, 1) if wanted])
            out[side][rows] = pictures
        return []


def _check(items: Sequence[Item]) -> list[tuple[Item, Refusal]]:
    refused = []
    for item in items:
        try:
            jpeg.check_data(item.data, plain=True)
        except Refusal as refusal:
            refused.append((item, refusal))
    return refused
