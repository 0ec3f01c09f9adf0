"""Plain JPEGs to square pictures through DALI, on the GPU or the CPU."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia import dali
from nvidia.dali import fn

from stores.errors import Pool5Error

BATCH = 256
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|can't allocate|cannot allocate|allocator_failure", re.IGNORECASE)


class BatchFailed(Exception):
    """DALI refused a batch. It rarely says for which picture."""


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
            resize: dict[str, Any] = {"interp_type": dali.types.DALIInterpType.INTERP_LINEAR, "antialias": True}
            pipeline.set_outputs(*(fn.resize(pictures, size=[side, side], **resize) for side in self._sides))
        pipeline.build()
        return pipeline

    def __call__(self, jpegs: Sequence[bytes]) -> list[torch.Tensor]:
        """For each side, uint8 (n, side, side, 3), ready on torch's current stream."""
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
        pictures = [
            torch.empty(len(jpegs), side, side, 3, dtype=torch.uint8, device=self._device) for side in self._sides
        ]
        for output, tensor in zip(outputs, pictures, strict=True):
            target = ctypes.c_void_p(tensor.data_ptr())
            if tensor.is_cuda:  # torch does the waiting, as it lets go of the GIL
                stream = torch.cuda.current_stream()
                output.copy_to_external(target, ctypes.c_void_p(stream.cuda_stream), non_blocking=True)
                stream.synchronize()
            else:
                output.copy_to_external(target)
        self._pipeline = pipeline
        return pictures
