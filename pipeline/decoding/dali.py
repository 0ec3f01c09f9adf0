"""The DALI pipeline that decodes and resizes plain JPEGs, on the GPU or the CPU."""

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
OUTPUTS_A_SIDE = 3
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|can't allocate|cannot allocate|allocator_failure", re.IGNORECASE)


class BatchFailed(Exception):
    """DALI refused a batch. It rarely says for which picture."""


def define(device: torch.device, sides: Sequence[int], threads: int) -> dali.Pipeline:
    """A pipeline whose outputs are each picture's strip for the proof, and then three for each side:

    - the square, framed by the picture's first and last column, which are resized only lengthwise: (side, side + 2, 3)
    - the picture's first row and its last, resized and framed likewise: (side + 2, 3) each

    `decoder.py` needs those edges to give the square's outermost pixels the values that Pillow gives them.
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
        last_line = pictures[-1]
        strip = fn.slice(last_line, start=[0], shape=[STRIP_WIDTH], axes=[0], out_of_bounds_policy="pad")
        outputs = [strip]
        first_column = pictures[:, :1]
        last_column = pictures[:, -1:]
        linear = dali.types.DALIInterpType.INTERP_LINEAR
        resize = partial(fn.resize, interp_type=linear, antialias=True, minibatch_size=BATCH)
        for side in sides:
            # Across, then down, rounding in between as Pillow does: the networks notice it on flat pictures.
            narrow: Any = resize(pictures, resize_x=side, mode="stretch")
            framed: Any = fn.cat(first_column, narrow, last_column, axis=1)
            framed = framed[:heights]  # drops the extra row, before any filter can reach it
            square = resize(framed, size=[side, side + 2])
            first_row = framed[0]
            last_row = framed[-1]
            outputs += [square, first_row, last_row]
        pipeline.set_outputs(*outputs)
    return pipeline


def feed(pipeline: dali.Pipeline, jpegs: np.ndarray, entries: np.ndarray) -> None:
    """Give the pipeline a batch, with no copy and as DALI's own type. It would go through a list in Python."""
    # `map` runs no Python for each file, which the feeding process must not do.
    slices = map(slice, entries["start"].tolist(), entries["end"].tolist())
    files = map(jpegs.__getitem__, slices)
    batch = TensorListCPU(list(map(TensorCPU, files)), contiguous=False)  # type: ignore[call-overload]
    pipeline.feed_input("jpegs", batch)
    pipeline.feed_input("heights", entries["height"].copy())


class Dali:
    """Runs one pipeline, for one thread at a time. It builds the pipeline on first use, and again after a failure."""

    def __init__(self, device: torch.device, sides: Sequence[int], threads: int) -> None:
        self._device = device
        self._sides = sides
        self._threads = threads
        self._pipeline: dali.Pipeline | None = None
        self._outputs: Any = None  # kept alive while their copies are queued

    def __call__(self, jpegs: np.ndarray, entries: np.ndarray) -> list[torch.Tensor]:
        """The outputs of `define`. Their copies are queued on torch's stream, and must end before the next call."""
        pipeline = self._pipeline
        self._pipeline = None  # until it has succeeded: DALI forbids reuse after a failure
        self._outputs = None
        try:
            pipeline = pipeline or self._build()
            feed(pipeline, jpegs, entries)
            self._outputs = pipeline.run()
        except RuntimeError as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(f"DALI ran out of memory on {self._device}") from error
            if pipeline is None:  # it could not be built, which is no fault of the batch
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
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            output.copy_to_external(target, stream, non_blocking=True)
        else:
            output.copy_to_external(target)
        return tensor
