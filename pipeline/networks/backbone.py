"""A registry entry made runnable: uint8 pictures in, the rows that the store keeps out."""

from typing import Any

import torch
from torch import Tensor

from pipeline.networks import cnn, siglip
from pipeline.networks.ops import Ops
from pipeline.networks.weights import Weights
from pipeline.specs import Spec
from stores import hub
from stores.errors import InputError
from stores.files import StrPath

ARCHITECTURES = {"vgg16": cnn.vgg16, "resnet": cnn.resnet, "inception": cnn.inception, "siglip": siglip.siglip}
Outputs = tuple[Tensor, ...]  # (float16 features,) or (uint8 features, scales)


class Backbone:
    """One network with its preprocessing. On a CPU, several threads may call it at once."""

    def __init__(self, spec: Spec, ops: Ops, weights_folder: StrPath | None, batch: int) -> None:
        self.spec, self.ops, self.batch = spec, ops, batch
        weights = Weights(hub.fetch(spec.repo, weights_folder, [hub.WEIGHTS]) / hub.WEIGHTS)
        build = ARCHITECTURES[spec.architecture]
        self._network = build(weights, ops)  # only now is it known which tensors count for the hash
        if faster := ops.for_weights(weights.hash()):
            network = build(weights, faster)
            self._network = lambda x: torch.cat([network(picture) for picture in x.split(1)])
        self.precision = ops.precision if faster else str(ops.dtype).removeprefix("torch.")
        self._path = weights.path
        self.recipe = {**spec.recipe(), "weights_hash": weights.hash()}
        mean, std = (torch.tensor(values, device=ops.device) for values in (spec.mean, spec.std))
        self._gain, self._shift = 1 / (255 * std), -mean / std
        self._graph: torch.cuda.CUDAGraph | None = None

    def _forward(self, pictures: Tensor) -> Outputs:
        x = pictures.new_zeros((*pictures.shape[:3], self.ops.input_channels), dtype=self.ops.precise.dtype)
        torch.addcmul(self._shift, pictures.flip(2) if self.spec.flip else pictures, self._gain, out=x[..., :3])
        features = self._network(x.permute(0, 3, 1, 2))
        if features.shape[1:] != self.spec.shape:
            raise InputError(f"{self._path} holds another network than {self.spec.repo}. Run `pool5 download`.")
        if self.spec.dtype == "float16":
            return (features.half(),)
        scales = features.amax((1, 2, 3), keepdim=True).float() / 255  # the maps follow a ReLU, so none is negative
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
