"""A GPU for machines that have none: torch's fake tensors, with stand-ins for streams, events, graphs and pinning.

Fake tensors have a device, a shape and a type but no values. So this shows that the GPU's branches run, keep their
tensors on one device and wait for it only where they should. It cannot show that their numbers are right.
"""

from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.networks.weights import Weights

DEVICE = torch.device("cuda", 0)


class InThisThread:
    """An executor. The fake mode holds only in the thread that entered it."""

    def __init__(self, *arguments):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    def shutdown(self, **options):
        pass


class HostWaits(TorchDispatchMode):
    """Lists the copies between host and device that would make the host wait for the stream."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.ops.aten.copy_.default:
            target, source, *non_blocking = arguments
            if target.device != source.device and not any(non_blocking) and not options.get("non_blocking"):
                self.found.append("copy_")
        elif function is torch.ops.aten._to_copy.default:
            moves = options.get("device", arguments[0].device).type != arguments[0].device.type
            if moves and not options.get("non_blocking"):
                self.found.append("to")
        return function(*arguments, **options)


class Substitutes(TorchFunctionMode):
    """For what fake tensors cannot do. cuDNN's fused calls are checked against their real signatures."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.cudnn_convolution_relu, torch.cudnn_convolution_add_relu):
            schema = getattr(torch.ops.aten, function.__name__).default._schema
            named = dict(zip((argument.name for argument in schema.arguments), arguments, strict=True))
            y = F.conv2d(*(named[name] for name in ("self", "weight", "bias", "stride", "padding")))
            return y + named["z"] if "z" in named else y
        if function is torch.Tensor.numpy and isinstance(arguments[0], FakeTensor):
            assert arguments[0].device.type == "cpu"
            return np.zeros(arguments[0].shape, str(arguments[0].dtype).removeprefix("torch."))
        return function(*arguments, **(options or {}))


def install(monkeypatch, stack):
    """Returns the stand-ins, which record their calls."""
    runtime = Mock(**{"cudaHostRegister.return_value": 0})
    cuda = SimpleNamespace(Stream=Mock(), Event=Mock(), CUDAGraph=Mock(), cudart=lambda: runtime)
    quiet = {"stream": lambda *_: nullcontext(), "graph": lambda *_, **__: nullcontext(), "_lazy_init": lambda: None}
    for name, stand_in in (vars(cuda) | quiet).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("pipeline.networks.runner.ThreadPoolExecutor", InThisThread)
    monkeypatch.setattr(Weights, "__getitem__", lambda self, name: torch.empty(self._file.get_slice(name).get_shape()))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
    stack.enter_context(Substitutes())
    cuda.waits = stack.enter_context(HostWaits()).found
    return cuda
