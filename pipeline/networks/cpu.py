"""Which operations this CPU can run."""

import torch

from pipeline.networks.int8.ops import Int8Ops
from pipeline.networks.ops import OneDnnOps, Ops, ops_for


def cpu_ops() -> list[Ops]:
    """Fastest first, and last the plain float32 that runs anywhere."""
    cpu = torch.device("cpu")
    plain = Ops(cpu, torch.float32)
    floats = ops_for(cpu)
    if not isinstance(floats, OneDnnOps):
        return [plain]
    if not torch.cpu._is_avx2_supported():  # the 8-bit layers are made for x86's kernels
        return [floats, plain]
    return [Int8Ops(cpu, floats.dtype), floats, plain]


def float_cpu_ops() -> list[Ops]:
    """The same for a network that has no 8-bit layers, and that bfloat16 may not suit."""
    cpu = torch.device("cpu")
    floats = ops_for(cpu)
    packed = [floats, floats.precise] if isinstance(floats, OneDnnOps) else []
    return [*dict.fromkeys(packed), Ops(cpu, torch.float32)]
