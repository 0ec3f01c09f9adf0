"""A network made runnable: uint8 pictures in, the rows that the store keeps out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.networks import cnn, digest, siglip
from pipeline.networks.ops import Ops
from pipeline.networks.spec import TIMM, Spec
from pipeline.networks.weights import Weights
from stores.errors import InputError
from stores.files import StrPath

ARCHITECTURES = {"vgg16": cnn.vgg16, "resnet": cnn.resnet, "inception": cnn.inception, "siglip": siglip.siglip}
Outputs = tuple[Tensor, ...]  # (float16 features,) or (uint8 features, scales)


def _builder(spec: Spec) -> Callable[[Weights, Ops], cnn.Network]:
    if spec.architecture != TIMM:
        return ARCHITECTURES[spec.architecture]
    from pipeline.networks.timm_models import model  # importing timm takes seconds

    return partial(model.network, spec)


def region_means(maps: Tensor, scales: Tensor | None = None) -> Tensor:
    """The rows of a pooled set, from maps as the store keeps them."""
    means = maps.mean((1, 2), dtype=torch.float32)
    return (means if scales is None else means * scales[:, None]).half()


class Backbone:
    """One network with its preprocessing. On a CPU, several threads may call it at once."""

    def __init__(self, spec: Spec, ops: Ops, weights_folder: StrPath | None, batch: int) -> None:
        self.spec, self.ops, self.batch = spec, ops, batch
        self.path = spec.weights_file(weights_folder)
        self.version = digest.version_of(self.path)
        self.weights_hash = digest.weights_hash(spec, self.path)
        self.recipe = {**spec.recipe(), "weights_hash": self.weights_hash}
        build = _builder(spec)
        if spec.architecture != TIMM and (faster := ops.for_weights(self.weights_hash)):
            network = build(Weights(self.path), faster)
            self._network: cnn.Network = lambda x: torch.cat([network(picture) for picture in x.split(1)])
            self.precision = ops.precision
        else:
            self._network = build(Weights(self.path), ops)
            self.precision = str(ops.dtype).removeprefix("torch.")
        mean, std = (torch.tensor(values, device=ops.device) for values in (spec.mean, spec.std))
        self._gain, self._shift = 1 / (255 * std), -mean / std
        self._graph: torch.cuda.CUDAGraph | None = None

    def _forward(self, pictures: Tensor) -> Outputs:
        x = pictures.new_zeros((*pictures.shape[:3], self.ops.input_channels), dtype=self.ops.precise.dtype)
        torch.addcmul(self._shift, pictures.flip(2) if self.spec.flip else pictures, self._gain, out=x[..., :3])
        features = self._network(x.permute(0, 3, 1, 2))
        if features.shape[1:] != self.spec.shape:
            raise InputError(f"{self.path} holds another network than {self.spec.repo}. Run `pool5 download`.")
        if self.spec.dtype == "float16":
            return (features.half(),)
        # Only built-in maps are kept in 8 bits. They follow a ReLU, so none is negative.
        scales = features.amax((1, 2, 3), keepdim=True).float() / 255
        return (features / scales.clamp_min(1e-30)).round_().to(torch.uint8), scales.flatten()

    @torch.inference_mode()
    def tune(self) -> None:
        """Let cuDNN time its kernels on a full batch, and Triton compile its own."""
        side = self.spec.side
        self._input = torch.zeros(self.batch, side, side, 3, dtype=torch.uint8, device=self.ops.device)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self._forward(self._input)

    @torch.inference_mode()
    def capture(self, pool: Any) -> None:
        """After `tune`, and in the same thread, record a full batch as a CUDA graph.

        A batch is then one call from Python, and every picture meets the same kernels whatever its batch's size.
        """
        graph = torch.cuda.CUDAGraph()
        with (
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            self._outputs = self._forward(self._input)
        self._graph = graph

    @torch.inference_mode()
    def __call__(self, pictures: Tensor) -> Outputs:
        """At most `batch` pictures (n, side, side, 3)."""
        if self._graph is None:
            return self._forward(pictures)
        self._input[: len(pictures)] = pictures
        self._graph.replay()
        return tuple(output[: len(pictures)].clone() for output in self._outputs)  # the next graph reuses the memory
