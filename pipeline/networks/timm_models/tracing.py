"""Finds the batch norms that can be folded into the convolution before them, by running the model once."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FOLDABLE_NORMS = (nn.BatchNorm2d, BatchNormAct2d)


def norms_after_convs(model: nn.Module, side: int) -> dict[nn.Module, nn.Module]:
    """By convolution, the batch norm that is the only user of its output. Both must run exactly once."""
    convs = [module for module in model.modules() if type(module) is nn.Conv2d]
    norms = [module for module in model.modules() if type(module) in FOLDABLE_NORMS and module.track_running_stats]
    if not norms:
        return {}

    tensors: dict[nn.Module, list[Tensor]] = defaultdict(list)  # a convolution's outputs, or a norm's inputs
    with ExitStack() as hooks, torch.inference_mode(), _UseCounter() as counter:
        for conv in convs:
            hooks.enter_context(conv.register_forward_hook(lambda conv, _, output: tensors[conv].append(output)))
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(lambda norm, inputs: tensors[norm].append(inputs[0])))
        model(torch.zeros(1, 3, side, side))

    only_tensor = {module: found[0] for module, found in tensors.items() if len(found) == 1}
    conv_by_output = {only_tensor[conv]: conv for conv in convs if conv in only_tensor}
    pairs: dict[nn.Module, nn.Module] = {}
    for norm in norms:
        x = only_tensor.get(norm)
        if x in conv_by_output and counter.uses[x] == 1:
            pairs[conv_by_output[x]] = norm
    return pairs


class _UseCounter(TorchFunctionMode):
    """Counts the torch calls that take each tensor, apart from those that only ask for a size."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: Counter[Tensor] = Counter()

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, int | torch.Size):
            for argument in (*args, *kwargs.values()):
                values = argument if isinstance(argument, list | tuple) else [argument]
                self.uses.update(value for value in values if isinstance(value, Tensor))
        return result
