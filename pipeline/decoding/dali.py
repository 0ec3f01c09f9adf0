"""Plain JPEGs to square pictures through DALI, on the GPU or the CPU."""

import ctypes
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia import dali
from nvidia.dali import fn
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from pipeline.decoding.proof import STRIP_WIDTH
from pipeline.decoding.shared import BATCH

Types = dali.types.DALIDataType
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|can't allocate|cannot allocate|allocator_failure", re.IGNORECASE)


class BatchFailed(Exception):
    """DALI refused a batch. It rarely says for which picture."""


def define(device: torch.device, sides: Sequence[int], threads: int) -> dali.Pipeline:
    """Its outputs are each picture's strip for the proof, and then three for each side:

    - the square, between the picture's first and last column resized lengthwise: (side, side + 2, 3)
    - the picture's first row and its last, resized and framed likewise: (side + 2, 3) each
    """
    gpu = device.type == "cuda"
    pipeline = dali.Pipeline(BATCH, threads, device.index if gpu else None, prefetch_queue_depth=1)
    with pipeline:
        jpegs = fn.external_source(name="jpegs", dtype=Types.UINT8, ndim=1, no_copy=True)
        heights = fn.external_source(name="heights", dtype=Types.INT32, ndim=0)
        # With a lower hardware load, a picture's pixels depend on its place in the batch.
        options = {"device": "mixed", "hw_decoder_load": 1.0, "affine": False} if gpu else {"device": "cpu"}
        # The caller turns pictures upright, so that both decoders share one reading of EXIF.
        pictures: Any = fn.decoders.image(jpegs, adjust_orientation=False, jpeg_fancy_upsampling=True, **options)
        outputs = [fn.slice(pictures[-1], start=[0], shape=[STRIP_WIDTH], axes=[0], out_of_bounds_policy="pad")]
        first_column, last_column = pictures[:, :1], pictures[:, -1:]
        linear = dali.types.DALIInterpType.INTERP_LINEAR
        resize = partial(fn.resize, interp_type=linear, antialias=True, minibatch_size=BATCH)
        for side in sides:
            # Across, then down, rounding in between as Pillow does: the networks notice it on flat pictures.
            narrow: Any = resize(pictures, resize_x=side, mode="stretch")
            framed: Any = fn.cat(first_column, narrow, last_column, axis=1)
            framed = framed[:heights]  # drops the extra row, before any filter can reach it
            outputs += resize(framed, size=[side, side + 2]), framed[0], framed[-1]
        pipeline.set_outputs(*outputs)
    return pipeline


def feed(pipeline: dali.Pipeline, jpegs: np.ndarray, entries: np.ndarray) -> None:
    """With no copy, and as DALI's own type: given a list, it would look at each file in Python."""
    files = map(jpegs.__getitem__, map(slice, entries["start"].tolist(), entries["end"].tolist()))
    batch = TensorListCPU(list(map(TensorCPU, files)), contiguous=False)  # type: ignore[call-overload]
    pipeline.feed_input("jpegs", batch)
    pipeline.feed_input("heights", entries["height"].copy())


class Dali:
    """One pipeline, for one thread at a time. It is built on first use."""

    def __init__(self, device: torch.device, sides: Sequence[int], threads: int) -> None:
        self._device, self._sides, self._threads = device, sides, threads
        self._pipeline: dali.Pipeline | None = None
        self._outputs: Any = None

    def __call__(self, jpegs: np.ndarray, entries: np.ndarray) -> list[torch.Tensor]:
        """The outputs of `define`. Their copies are queued on torch's stream, and must end before the next call."""
        pipeline, self._pipeline, self._outputs = self._pipeline, None, None  # DALI forbids reuse after a failure
        try:
            pipeline = pipeline or self._build()
            feed(pipeline, jpegs, entries)
            self._outputs = pipeline.run()
        except RuntimeError as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(f"DALI ran out of memory on {self._device}") from error
            if pipeline is None:
                raise
            raise BatchFailed(str(error)) from error
        self._pipeline = pipeline
        return [self._copy(output) for output in self._outputs]

    def _build(self) -> dali.Pipeline:
        pipeline = define(self._device, self._sides, self._threads)
        pipeline.build()
        return pipeline

    def _copy(self, output: Any) -> torch.Tensor:
        tensor = torch.empty(len(output), *output[0].shape(), dtype=torch.uint8, device=self._device)
        target = ctypes.c_void_p(tensor.data_ptr())
        if tensor.is_cuda:
            output.copy_to_external(target, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), non_blocking=True)
        else:
            output.copy_to_external(target)
        return tensor
