"""Chooses the operations that this machine can run."""

import torch

from pipeline.networks.device import has_bfloat16
from pipeline.networks.int8.ops import Int8Ops
from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.ops.plain import Ops

CPU = torch.device("cpu")


def ops_for(device: torch.device) -> Ops:
    """Floating-point operations that are quick on this device, and need no start-up check."""
    if device.type == "cuda":
        return Ops(device, torch.float16)
    if not torch.backends.mkldnn.is_available():
        return Ops(device, torch.float32)
    return OneDnnOps(device, torch.bfloat16 if has_bfloat16(device) else torch.float32)


def cpu_ops() -> list[Ops]:
    """The choices for a built-in network, fastest first. The last is plain float32, which runs anywhere."""
    plain = Ops(CPU, torch.float32)
    floats = ops_for(CPU)
    if not isinstance(floats, OneDnnOps):
        return [plain]
    if not torch.cpu._is_avx2_supported():  # the 8-bit layers are made for x86's kernels
        return [floats, plain]
    return [Int8Ops(CPU, floats.dtype), floats, plain]


def float_cpu_ops() -> list[Ops]:
    """The choices for a timm model, fastest first. It has no 8-bit layers, and bfloat16 may not suit it."""
    plain = Ops(CPU, torch.float32)
    floats = ops_for(CPU)
    if not isinstance(floats, OneDnnOps):
        return [plain]
    if floats.dtype == torch.float32:
        return [floats, plain]
    return [floats, floats.precise, plain]
