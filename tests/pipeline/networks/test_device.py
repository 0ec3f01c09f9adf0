"""Hosts whose GPU cannot be used, shown as torch shows them."""

import warnings

import pytest
import torch

from pipeline.networks.device import choose_device, usable_gpus
from stores import InputError

V100, T4, A10, H100, B200 = (7, 0), (7, 5), (8, 6), (9, 0), (10, 0)
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CUDA_12 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver"


def pretend(monkeypatch, gpus, codes=CUDA_13, fault=None):
    """`fault` is what the driver raises. NVML still counts the GPUs then."""

    def init():
        if fault:
            raise RuntimeError(fault)

    def is_available():
        if fault:
            warnings.warn(f"CUDA initialization: {fault}", stacklevel=1)
        return not fault

    monkeypatch.setattr(torch.version, "cuda", "12.6" if codes.startswith(CUDA_12) else "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_arch_list", codes.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: gpus[number])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda number: "Card")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("gpus", "codes", "fault", "words"),
    [
        ([H100] * 4, CUDA_13, OLD_DRIVER.format(12020), "too old: it has CUDA 12.2.*580.*make install CUDA=12"),
        ([H100], CUDA_13, OLD_DRIVER.format(11040), r"CUDA 11.4.*580 or later[).]"),
        ([V100] * 4, CUDA_13, None, "no kernels for the Card, of compute capability 7.0.*make install CUDA=12"),
        ([V100, H100], CUDA_13, None, "CUDA_VISIBLE_DEVICES, as GPU 1 would do"),
        ([B200], CUDA_12, None, "10.0.*a later CUDA"),
        ([], CUDA_13, "Found no NVIDIA driver on your system.", "finds no GPU"),
        ([T4], CUDA_13, "Unexpected error from cudaGetDeviceCount(). Error 803: unsupported", r"start: Error 803"),
    ],
)
def test_an_unusable_gpu_is_named_with_its_remedy(gpus, codes, fault, words, monkeypatch):
    pretend(monkeypatch, gpus, codes, fault)
    assert usable_gpus() == 0
    with pytest.raises(InputError, match=words) as error:
        choose_device("cuda")
    device, said = choose_device(None)
    assert device.type == "cpu" and said.removeprefix("CPU (").removesuffix(")") in str(error.value)


@pytest.mark.parametrize(
    ("gpus", "codes", "count"),
    [
        ([H100, (8, 9), A10, T4], CUDA_13, 4),
        ([H100, H100, V100], CUDA_13, 2),
        ([V100], CUDA_12, 1),
        ([B200], f"{CUDA_12} compute_90", 1),
        ([H100, B200], "sm_90a compute_90a", 1),
        ([A10], "gfx90a gfx942", 1),
    ],
)
def test_gpus_that_torch_has_code_for_are_used(gpus, codes, count, monkeypatch):
    pretend(monkeypatch, gpus, codes)
    assert usable_gpus() == count
    assert choose_device(None) == (torch.device("cuda", 0), "Card (a GPU was found)")
    assert choose_device("cpu")[0].type == "cpu"


def test_this_machines_own_torch_gives_an_answer():
    device, words = choose_device(None)
    assert (device.type == "cpu") == (usable_gpus() == 0) == words.startswith("CPU (")
