"""Which device to compute on, and why it is not the GPU when it is not."""

import re
import warnings

import torch

from stores.errors import InputError

_FOR_CUDA_12 = "install pool5 for CUDA 12 with `make install CUDA=12`"
_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA version


def choose_device(asked: str | None) -> tuple[torch.device, str]:
    """The device, and a phrase for the user that says which it is and why."""
    if asked == "cpu":
        return torch.device("cpu"), "CPU (as asked)"
    if usable_gpus():
        why = "as asked" if asked else "a GPU was found"
        return torch.device("cuda", 0), f"{torch.cuda.get_device_name(0)} ({why})"
    if asked:
        raise InputError(f"--device cuda was asked for, but {_why_no_gpu()}. Or use --device cpu.")
    return torch.device("cpu"), f"CPU ({_why_no_gpu()})"


def usable_gpus() -> int:
    """How many GPUs torch can compute on, from number 0 up to the first that it cannot. CUDA puts the oldest last.

    This starts the driver, so a process that is forked afterwards cannot use CUDA. It creates no context.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's take many lines, and `choose_device` gives the cause in one
        if not torch.cuda.is_available():  # device_count() asks NVML, which also counts GPUs behind an old driver
            return 0
        usable = [_has_kernels(number) for number in range(torch.cuda.device_count())]
    return len(usable) if all(usable) else usable.index(False)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has native bfloat16. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _built_for() -> list[tuple[str, tuple[int, int], str]]:
    """The kind, compute capability and suffix of each code in this torch: `sm_90a` is ("sm", (9, 0), "a")."""
    codes = re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", " ".join(torch.cuda.get_arch_list()))
    return [(kind, (int(major), int(minor)), suffix) for kind, major, minor, suffix in codes]


def _has_kernels(gpu: int) -> bool:
    capability = torch.cuda.get_device_capability(gpu)

    def runs(kind: str, target: tuple[int, int], suffix: str) -> bool:
        if suffix == "a":  # for that very GPU
            return capability == target
        if kind == "compute" and not suffix:  # PTX, which the driver compiles for any later GPU
            return capability >= target
        return capability >= target and capability[0] == target[0]

    codes = _built_for()
    return not codes or any(runs(*code) for code in codes)  # a ROCm build names its GPUs otherwise


def _why_no_gpu() -> str:
    """Why no GPU can be used, and the remedy."""
    if not torch.version.cuda:
        return "this build of torch has no CUDA; to use a GPU, install one that has"
    cuda = int(torch.version.cuda.partition(".")[0])
    try:
        torch.cuda.init()  # is_available() gives its reason only once, as a warning, and this raises it every time
    except RuntimeError as error:
        return _driver_fault(str(error), cuda)
    major, minor = torch.cuda.get_device_capability(0)
    cause = f"this build of torch has no kernels for the {torch.cuda.get_device_name(0)}"
    if others := [number for number in range(torch.cuda.device_count()) if _has_kernels(number)]:
        remedy = f"leave it out of CUDA_VISIBLE_DEVICES, as GPU {others[0]} would do"
    elif all((major, minor) > target for _, target, _ in _built_for()):
        remedy = "install a torch that is built for a later CUDA"
    else:
        remedy = _FOR_CUDA_12 if cuda > 12 else "install a torch that is built for CUDA 12.6, or use a newer GPU"
    return f"{cause}, of compute capability {major}.{minor}; {remedy}"


def _driver_fault(message: str, cuda: int) -> str:
    if old := re.search(r"too old \(found version (\d+)\)", message):
        major, minor = divmod(int(old[1]) // 10, 100)  # 12020 is 12.2
        remedy = f"update it to {_FIRST_DRIVER[cuda]} or later" if cuda in _FIRST_DRIVER else "update it"
        if major == 12 < cuda:
            remedy += f", or {_FOR_CUDA_12}"
        return f"the NVIDIA driver is too old: it has CUDA {major}.{minor}, and torch needs CUDA {cuda}; {remedy}"
    if "no NVIDIA driver" in message or "No CUDA GPUs" in message:
        return "torch finds no GPU; if there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    # torch's guess at the cause comes before the driver's own "Error 804: ...".
    detail = re.search(r"Error \d+: .*", message)
    cause = detail[0] if detail else message.partition("\n")[0]
    return f"CUDA does not start: {cause.rstrip('.')}; check `nvidia-smi`, and that the driver has CUDA {cuda}"
