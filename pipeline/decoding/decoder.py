"""A shard's images to upright square pictures: plain JPEGs by DALI, the rest by Pillow, side by side."""

import io
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch
from PIL import Image

from pipeline.decoding import exif, jpeg, pillow
from pipeline.execution.processes import Processes
from pipeline.items import Item, Refusal, grouped
from stores.errors import Pool5Error

BATCH_PIXELS = 200_000_000  # decoded at full size at once, which bounds DALI's memory
LARGE_PIXELS = 32_000_000
MAX_PROCESSES = 64


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


class Decoder:
    """Safe to call from several threads."""

    def __init__(self, device: torch.device, sides: Sequence[int], cores: int) -> None:
        self.device, self.sides = device, list(sides)
        self._processes, self._most_processes = Processes(), min(cores, MAX_PROCESSES)
        self.abort = self._processes.abort
        self._cpu = ThreadPoolExecutor(self._most_processes, "cpu")  # each thread waits on a process
        self._large = threading.Semaphore(2)  # a 200-megapixel picture takes about 2 GB on its way through
        # Progressive JPEGs are slow and need every core, so they queue apart from those that the hardware takes.
        self._pipelines: dict[bool, queue.LifoQueue] = {}
        if not has_dali():
            self.name = "Pillow (DALI is not installed; it is built for Linux only)"
            return
        from pipeline.decoding.dali import BATCH, Dali

        self._batch = BATCH
        gpu = device.type == "cuda"
        self.name = f"DALI on the {'GPU' if gpu else 'CPU'}, and Pillow for all but plain JPEGs"
        self._pipelines = {False: queue.LifoQueue(), True: queue.LifoQueue()}
        for progressive, pipelines in self._pipelines.items():
            for _ in range(2 if gpu else 1):
                pipelines.put(Dali(device, sides, min(cores, 4) if gpu and not progressive else cores))

    def try_out(self) -> None:
        """Start the decoders, and fail now if they cannot work, so that files are not blamed for it later."""
        count = self._most_processes if self.device.type == "cuda" else 1
        started = [self._cpu.submit(self._check, []) for _ in range(count)]
        if self._pipelines:
            from pipeline.decoding.dali import BatchFailed

            Image.linear_gradient("L").convert("RGB").save(buffer := io.BytesIO(), "JPEG")
            try:
                with ThreadPoolExecutor() as pool:  # the hardware's pipelines are always needed: build them all now
                    list(pool.map(lambda dali: dali([buffer.getvalue()]), list(self._pipelines[False].queue)))
            except BatchFailed as error:
                raise Pool5Error(f"DALI does not work on {self.device}: {error}") from error
        for process in started:
            process.result()

    def close(self) -> None:
        self._cpu.shutdown(cancel_futures=True)
        self._processes.close()
        self._pipelines.clear()

    def __call__(self, items: Sequence[Item]) -> dict[int, torch.Tensor]:
        """For each side, uint8 (n, side, side, 3). An item that cannot be decoded is refused, and its row is junk."""
        out = {s: torch.empty(len(items), s, s, 3, dtype=torch.uint8, device=self.device) for s in self.sides}
        plain = [row for row, item in enumerate(items) if self._pipelines and item.header.plain]
        others = sorted({*range(len(items))} - {*plain})
        slow = {row: self._cpu.submit(self._careful, items[row]) for row in others}
        # Where a JPEG's data runs out before its end marker, the hardware fills in an earlier picture's pixels.
        # Only counting its blocks can tell, which the otherwise idle cores do meanwhile.
        baseline = [items[row] for row in plain if not items[row].header.progressive]
        checks = [self._cpu.submit(self._check, some) for some in grouped(baseline, 4 << 20, 64)]
        for progressive in (False, True):
            rows = [row for row in plain if items[row].header.progressive == progressive]
            for batch in self._batches(items, rows):
                for row in self._fast(items, batch, out):
                    slow[row] = self._cpu.submit(self._careful, items[row])
        decoded = {row: pictures for row, future in slow.items() if (pictures := future.result())}
        for item, refusal in chain.from_iterable(check.result() for check in checks):
            item.refuse(refusal)
        if decoded:
            for place, side in enumerate(self.sides):
                stacked = np.stack([pictures[place] for pictures in decoded.values()])
                out[side][list(decoded)] = torch.from_numpy(stacked).to(self.device)
        return out

    def _careful(self, item: Item) -> list[np.ndarray]:
        with self._large if item.header.width * item.header.height > LARGE_PIXELS else nullcontext():
            (answer,) = self._processes.map(pillow.resized, [item.data], item.header, self.sides)
        if isinstance(answer, Refusal):
            item.refuse(answer)
            return []
        return answer

    def _check(self, items: Sequence[Item]) -> list[tuple[Item, Refusal]]:
        answers = self._processes.map(partial(jpeg.check_data, plain=True), [item.data for item in items])
        return [(item, answer) for item, answer in zip(items, answers, strict=True) if isinstance(answer, Refusal)]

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
            results = pipeline([item.data for item in items])
        finally:
            pipelines.put(pipeline)
        return [result.mended([(item.header.width, item.header.height) for item in items]) for result in results]

    def _fast(self, items: Sequence[Item], rows: list[int], out: dict[int, torch.Tensor]) -> list[int]:
        """Decode these rows into `out`, and return those that Pillow must look at instead."""
        from pipeline.decoding.dali import BatchFailed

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
