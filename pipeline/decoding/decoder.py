"""The feeding process's side of decoding: it turns a batch of plain JPEGs into upright squares in a shard's rows."""

import queue
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.decoding import exif
from pipeline.decoding.dali import OUTPUTS_A_SIDE, BatchFailed, Dali
from pipeline.networks.streams import Stream, upload, wait_for_stream

MOST_THREADS = 32
# A batch of pictures is (picture, row, column, colour).
ROW_AXIS = 1
COLUMN_AXIS = 2


class Decoder:
    """A pool of DALI pipelines that several threads may call. Each has its own stream, apart from the networks'."""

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
        """Fill these entries' rows of `out`, by side, and the start of `strips`. Returns whether each was decoded."""
        try:
            strips[: len(entries)] = self._decode(jpegs, entries, out)
            return np.ones(len(entries), bool)
        except BatchFailed:
            if len(entries) == 1:
                return np.zeros(1, bool)
        # Halve the batch. The sound files must still go through DALI, or a neighbour would change their pixels.
        half = len(entries) // 2
        first_half = self(jpegs, entries[:half], out, strips)
        second_half = self(jpegs, entries[half:], out, strips[half:])
        return np.concatenate([first_half, second_half])

    def _decode(self, jpegs: np.ndarray, entries: np.ndarray, out: dict[int, Tensor]) -> np.ndarray:
        """Returns the strips."""
        pipeline, stream = self._idle.get()
        try:
            with stream.current():
                strips, *outputs = pipeline(jpegs, entries)
                rows = upload(entries["row"], strips.device)
                for number, side in enumerate(self._sides):
                    start = number * OUTPUTS_A_SIDE
                    framed, first_row, last_row = outputs[start : start + OUTPUTS_A_SIDE]
                    pictures = _mended(framed, first_row, last_row, entries)
                    _turn_upright(pictures, entries["orientation"])
                    out[side].index_copy_(0, rows, pictures)
                strips_on_host = strips.to("cpu", non_blocking=True)
                wait_for_stream(strips.device)  # the batch's one wait
        finally:
            self._idle.put((pipeline, stream))
        return strips_on_host.numpy()


def _mended(framed: Tensor, first_row: Tensor, last_row: Tensor, entries: np.ndarray) -> Tensor:
    """The squares inside `framed`, with Pillow's values in their outermost pixels.

    Where the filter overhangs a picture, Pillow drops the taps and DALI repeats the edge. That thickens
    a screenshot's frame enough to move ResNet's features to a cosine of 0.98.
    """
    side = framed.shape[ROW_AXIS]
    pictures = framed[:, :, 1:-1]
    widths_and_heights = np.stack([entries["width"], entries["height"]])
    overhang_across, overhang_down = upload(_overhang(widths_and_heights, side), framed.device)

    # Each of these steps takes the first and the last along its axis.
    edge_columns = framed[:, :, :: side + 1]
    edge_rows = torch.stack([first_row, last_row], ROW_AXIS)[:, :, 1:-1]
    outer_columns = pictures[:, :, :: side - 1]
    outer_rows = pictures[:, :: side - 1]
    _remove_overhang(outer_columns, edge_columns, overhang_across)
    _remove_overhang(outer_rows, edge_rows, overhang_down)
    return pictures


def _remove_overhang(outer_pixels: Tensor, edge: Tensor, overhang: Tensor) -> None:
    """Take the repeated edge's share out of the outermost pixels, in place."""
    values = outer_pixels.float()
    values.addcmul_(overhang[:, None, None, None], values - edge)
    outer_pixels.copy_(values.round_().clamp_(0, 255))


def _overhang(lengths: np.ndarray, side: int) -> np.ndarray:
    """For the outermost pixel, the filter's weight outside the picture as a share of its weight inside."""
    radius = np.maximum(lengths / side, 1)[..., None]
    centre = radius / 2
    distances = np.arange(np.ceil(2 * radius.max())) + 0.5  # of the taps from the edge

    def total_weight(taps: np.ndarray) -> np.ndarray:
        return np.maximum(1 - np.abs(taps - centre) / radius, 0).sum(-1)

    return (total_weight(-distances) / total_weight(distances)).astype(np.float32)


def _turn_upright(pictures: Tensor, orientations: np.ndarray) -> None:
    for orientation in exif.CORRECTIONS.keys() & set(orientations.tolist()):
        correction = exif.CORRECTIONS[orientation]
        flipped_axes = []
        if correction.flip_top_bottom:
            flipped_axes.append(ROW_AXIS)
        if correction.flip_left_right:
            flipped_axes.append(COLUMN_AXIS)

        indexes = upload(np.flatnonzero(orientations == orientation), pictures.device)
        selected = pictures.index_select(0, indexes)
        if correction.swap_axes:
            selected = selected.transpose(ROW_AXIS, COLUMN_AXIS)
        pictures.index_copy_(0, indexes, selected.flip(flipped_axes))
