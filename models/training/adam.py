"""Adam over PyTorch's fused step. Its optimizer classes take over a second to import the compiler."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam:
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.weight_decay = weight_decay
        self.state = [
            {"step": torch.zeros((), device=parameter.device)} | {name: torch.zeros_like(parameter) for name in MOMENTS}
            for parameter in self.parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients and clear them. A parameter that has none is left alone."""
        used = [(p, p.grad, state) for p, state in zip(self.parameters, self.state, strict=True) if p.grad is not None]
        first, second, steps = ([state[name] for _, _, state in used] for name in (*MOMENTS, "step"))
        adam(
            [parameter for parameter, _, _ in used],
            [gradient for _, gradient, _ in used],
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for parameter in self.parameters:
            parameter.grad = None
