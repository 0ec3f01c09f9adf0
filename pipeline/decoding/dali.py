"""Plain JPEGs to square pictures through DALI, on the GPU or the CPU."""

import ctypes
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia import dali
from nvidia.dali import fn

from stores.errors import Pool5Error

BATCH = 256
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|can't allocate|cannot allocate|allocator_failure", re.IGNORECASE)


class BatchFailed(Exception):
    """DALI refused a batch. It rarely says for which picture."""


class Resized(NamedTuple):
    pictures: torch.Tensor  # uint8 (n, side, side, 3)
    columns: torch.Tensor  # (n, side, 2, 3): the first and last of each original, resized lengthwise
    rows: torch.Tensor  # (n, 2, side, 3)

    def mended(self, sizes: Sequence[tuple[int, int]]) -> torch.Tensor:
        """The pictures, with Pillow's values in their outermost pixels. `sizes` are the originals' width and height.

        Where the filter overhangs a picture, Pillow drops the taps and DALI repeats the edge. That thickens
        a screenshot's frame enough to move ResNet's features to a cosine of 0.98.
        """
        pictures, side = self.pictures, self.pictures.shape[1]
        radius = np.maximum(np.transpose(sizes) / side, 1)[..., None]  # 2, n, 1
        taps = np.arange(np.ceil(2 * radius.max())) + 0.5  # distances from the edge
        outside, inside = (np.maximum(1 - np.abs(at - radius / 2) / radius, 0).sum(-1) for at in (-taps, taps))
        excess = torch.tensor((outside / inside)[..., None, None, None], dtype=torch.float32, device=pictures.device)
        borders = pictures[:, :, :: side - 1], pictures[:, :: side - 1]
        for border, edge, share in zip(borders, (self.columns, self.rows), excess, strict=True):
            value = border.float()
            border.copy_(value.addcmul_(share, value - edge).round_().clamp_(0, 255))
        return pictures


class Dali:
    """One pipeline, for one thread at a time. It is built on first use."""

    def __init__(self, device: torch.device, sides: Sequence[int], threads: int) -> None:
        self._device, self._sides, self._threads = device, sides, threads
        self._pipeline: dali.Pipeline | None = None

    def _build(self) -> dali.Pipeline:
        gpu = self._device.type == "cuda"
        pipeline = dali.Pipeline(BATCH, self._threads, self._device.index if gpu else None, prefetch_queue_depth=1)
        with pipeline:
            # With a lower hardware load, a picture's pixels depend on its place in the batch.
            options = {"device": "mixed", "hw_decoder_load": 1.0, "affine": False} if gpu else {"device": "cpu"}
            jpegs = fn.external_source(name="jpegs", dtype=dali.types.DALIDataType.UINT8, ndim=1, no_copy=True)
            # The caller turns pictures upright, so that both decoders share one reading of EXIF.
            pictures = fn.decoders.image(jpegs, adjust_orientation=False, jpeg_fancy_upsampling=True, **options)
            columns = fn.cat(pictures[:, :1], pictures[:, -1:], axis=1)
            resize = partial(fn.resize, interp_type=dali.types.DALIInterpType.INTERP_LINEAR, antialias=True)
            outputs: list[Any] = []
            for side in self._sides:
                # Across, then down, rounding in between as Pillow does: the networks notice it on flat pictures.
                narrow: Any = resize(pictures, resize_x=side, mode="stretch")
                outputs.append(resize(narrow, size=[side, side]))
                outputs.append(resize(columns, size=[side, 2], minibatch_size=BATCH))
                outputs.append(fn.cat(narrow[:1], narrow[-1:], axis=0))
            pipeline.set_outputs(*outputs)
        pipeline.build()
        return pipeline

    def __call__(self, jpegs: Sequence[bytes]) -> list[Resized]:
        """One result for each side, ready on torch's current stream."""
        pipeline, self._pipeline = self._pipeline, None  # DALI forbids reuse after a failure
        try:
            pipeline = pipeline or self._build()
            pipeline.feed_input("jpegs", [np.frombuffer(jpeg, np.uint8) for jpeg in jpegs])
            outputs: Any = pipeline.run()
        except RuntimeError as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(f"DALI ran out of memory on {self._device}") from error
            if pipeline is None:
                raise Pool5Error(f"DALI cannot start on {self._device}: {error}") from error
            raise BatchFailed(str(error)) from error
        tensors = [self._copy(output) for output in outputs]
        if self._device.type == "cuda":  # torch does the waiting, as it lets go of the GIL
            torch.cuda.current_stream().synchronize()
        self._pipeline = pipeline
        return [Resized(*tensors[first : first + 3]) for first in range(0, len(tensors), 3)]

    def _copy(self, output: Any) -> torch.Tensor:
        tensor = torch.empty(len(output), *output[0].shape(), dtype=torch.uint8, device=self._device)
        target = ctypes.c_void_p(tensor.data_ptr())
        if tensor.is_cuda:
            output.copy_to_external(target, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), non_blocking=True)
        else:
            output.copy_to_external(target)
        return tensor
