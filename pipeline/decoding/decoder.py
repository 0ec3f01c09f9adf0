"""The feeding process's side of decoding: a batch of plain JPEGs to upright squares in a shard's rows."""

import queue
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.decoding import exif
from pipeline.decoding.dali import BatchFailed, Dali
from pipeline.networks.streams import Stream, upload, wait_for_stream

MOST_THREADS = 32


class Decoder:
    """A few DALI pipelines. Several threads may call it, and it runs ahead of the networks, which have their own."""

    def __init__(self, device: torch.device, sides: Sequence[int], cores: int, pipelines: int = 1) -> None:
        self._sides = sides
        # Each may use every core: progressive files are Huffman-decoded there, and so are all without a JPEG engine.
        threads = min(cores, MOST_THREADS)
        self._idle: queue.SimpleQueue[tuple[Dali, Stream]] = queue.SimpleQueue()
        for _ in range(pipelines):
            self._idle.put((Dali(device, sides, threads), Stream(device, urgent=True)))

    def __call__(
        self, jpegs: np.ndarray, entries: np.ndarray, out: dict[int, Tensor], strips: np.ndarray
    ) -> np.ndarray:
        """Fill these entries' rows of `out`, and the first of `strips`. Returns whether each was decoded."""
        try:
            strips[: len(entries)] = self._decode(jpegs, entries, out)
            return np.ones(len(entries), bool)
        except BatchFailed:
            if len(entries) == 1:
                return np.zeros(1, bool)
        # The sound ones must still go through DALI, or a neighbour would change their pixels.
        half = len(entries) // 2
        first = self(jpegs, entries[:half], out, strips)
        return np.concatenate([first, self(jpegs, entries[half:], out, strips[half:])])

    def _decode(self, jpegs: np.ndarray, entries: np.ndarray, out: dict[int, Tensor]) -> np.ndarray:
        pipeline, stream = self._idle.get()
        try:
            with stream.current():
                strips, *outputs = pipeline(jpegs, entries)
                rows = upload(entries["row"], strips.device)
                for place, side in enumerate(self._sides):
                    framed, first_row, last_row = outputs[3 * place : 3 * place + 3]
                    pictures = _mended(framed, first_row, last_row, entries)
                    _turn_upright(pictures, entries["orientation"])
                    out[side].index_copy_(0, rows, pictures)
                on_host = strips.to("cpu", non_blocking=True)
                wait_for_stream(strips.device)  # the batch's one wait
        finally:
            self._idle.put((pipeline, stream))
        return on_host.numpy()


def _mended(framed: Tensor, first_row: Tensor, last_row: Tensor, entries: np.ndarray) -> Tensor:
    """The squares, with Pillow's values in their outermost pixels.

    Where the filter overhangs a picture, Pillow drops the taps and DALI repeats the edge. That thickens
    a screenshot's frame enough to move ResNet's features to a cosine of 0.98.
    """
    side = framed.shape[1]
    pictures = framed[:, :, 1:-1]
    across, down = upload(_overhang(np.stack([entries["width"], entries["height"]]), side), framed.device)
    edge_columns = framed[:, :, :: side + 1]
    edge_rows = torch.stack([first_row, last_row], 1)[:, :, 1:-1]
    for border, edge, share in (
        (pictures[:, :, :: side - 1], edge_columns, across),
        (pictures[:, :: side - 1], edge_rows, down),
    ):
        value = border.float()
        border.copy_(value.addcmul_(share[:, None, None, None], value - edge).round_().clamp_(0, 255))
    return pictures


def _overhang(lengths: np.ndarray, side: int) -> np.ndarray:
    """For the outermost pixel, the filter's weight outside the picture as a share of its weight inside."""
    radius = np.maximum(lengths / side, 1)[..., None]
    taps = np.arange(np.ceil(2 * radius.max())) + 0.5  # distances from the edge
    outside, inside = (np.maximum(1 - np.abs(at - radius / 2) / radius, 0).sum(-1) for at in (-taps, taps))
    return (outside / inside).astype(np.float32)


def _turn_upright(pictures: Tensor, orientations: np.ndarray) -> None:
    for orientation in exif.UPRIGHT.keys() & set(orientations.tolist()):
        places = upload(np.flatnonzero(orientations == orientation), pictures.device)
        swap, *mirrors = exif.UPRIGHT[orientation]
        some = pictures.index_select(0, places)
        some = some.transpose(1, 2) if swap else some
        pictures.index_copy_(0, places, some.flip([axis for axis, wanted in enumerate(mirrors, 1) if wanted]))
