"""The Triton kernels with no GPU: their results through Triton's interpreter, and that they compile for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

INTERPRETED = """
import torch
from pipeline.networks.ops.gpu import TritonOps
from pipeline.networks.ops.plain import Ops
plain, fused = (kind(torch.device("cpu"), torch.float16) for kind in (Ops, TritonOps))
torch.manual_seed(0)
for channels, side, size, padding in [(64, 8, 2, 0), (128, 6, 3, 1), (8, 7, 3, 1)]:
    x = plain.put(torch.randn(2, channels, side, side))
    assert torch.equal(fused.max_pool(x, size, padding), plain.max_pool(x, size, padding))
total, x, weight, bias = (torch.randn(shape).half() for shape in [(2, 3, 768), (3, 768), 768, 768])
expected_total = total.clone()
expected = plain.add_norm(expected_total, x, weight, bias, 1e-6)
torch.testing.assert_close(fused.add_norm(total, x, weight, bias, 1e-6), expected, atol=0.01, rtol=0.01)
assert torch.equal(total, expected_total)
"""


def test_the_kernels_equal_plain_torch():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", INTERPRETED], cwd=Path(__file__).parents[3], env=environment, check=True)


def test_the_kernels_compile_for_an_h100():
    from triton.backends.compiler import GPUTarget

    from pipeline.networks.ops import kernels

    for kernel, types, constants in [
        (kernels._max_pool, ["*fp16"] * 2 + ["i32"] * 4, {"SIZE": 3, "PADDING": 1, "PIXELS": 32, "DEPTH": 64}),
        (kernels._add_norm, ["*fp16"] * 5 + ["fp32"], {"WIDTH": 768, "BLOCK": 1024}),
    ]:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
