"""Runs one network with its preprocessing: uint8 pictures go in, and the rows that the store keeps come out."""

import pkgutil
from typing import Any

import torch
from torch import Tensor

from pipeline.networks import digest
from pipeline.networks.architectures import ARCHITECTURES
from pipeline.networks.ops.plain import Network, Ops, dtype_name
from pipeline.networks.spec import TIMM, Spec
from pipeline.networks.weights import Weights
from stores.errors import InputError
from stores.files import StrPath

Outputs = tuple[Tensor, ...]  # (float16 features,) or (uint8 features, scales)


class Backbone:
    """One network with its preprocessing. On a CPU, several threads may call it at once."""

    def __init__(self, spec: Spec, ops: Ops, weights_folder: StrPath | None, batch: int) -> None:
        self.spec = spec
        self.ops = ops
        self.batch = batch
        self.path = spec.weights_file(weights_folder)
        self.version = digest.version_of(self.path)
        self.weights_hash = digest.weights_hash(spec, self.path)
        self.recipe = {**spec.recipe(), "weights_hash": self.weights_hash}

        calibrated = None if spec.architecture == TIMM else ops.for_weights(self.weights_hash)
        network = _build(spec, Weights(self.path), calibrated or ops)
        self._network = _one_picture_at_a_time(network) if calibrated else network
        self.precision = ops.precision if calibrated else dtype_name(ops.dtype)

        mean = torch.tensor(spec.mean, device=ops.device)
        std = torch.tensor(spec.std, device=ops.device)
        self._gain = 1 / (255 * std)
        self._shift = -mean / std
        self._graph: torch.cuda.CUDAGraph | None = None

    @torch.inference_mode()
    def __call__(self, pictures: Tensor) -> Outputs:
        """The rows for at most `batch` pictures (n, side, side, 3)."""
        if self._graph is None:
            return self._forward(pictures)
        count = len(pictures)
        self._graph_input[:count] = pictures
        self._graph.replay()
        return tuple(output[:count].clone() for output in self._graph_outputs)  # the next graph reuses the memory

    @torch.inference_mode()
    def tune(self) -> None:
        """Let cuDNN time its kernels on a full batch, and Triton compile its own."""
        side = self.spec.side
        self._graph_input = torch.zeros(self.batch, side, side, 3, dtype=torch.uint8, device=self.ops.device)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self._forward(self._graph_input)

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
            self._graph_outputs = self._forward(self._graph_input)
        self._graph = graph

    def _forward(self, pictures: Tensor) -> Outputs:
        features = self._network(self._normalised(pictures))
        if features.shape[1:] != self.spec.shape:
            raise InputError(
                f"{self.path} gives features of shape {tuple(features.shape[1:])} and not {self.spec.shape}, so it "
                f"holds another network than {self.spec.repo}. Run `pool5 download`, or if you added this set, "
                "correct its shape in SPECS."
            )
        if self.spec.dtype == "float16":
            return (features.half(),)
        return _as_uint8(features)

    def _normalised(self, pictures: Tensor) -> Tensor:
        """(n, side, side, 3) -> (n, channels, side, side), where any channel after the third is zero."""
        x = pictures.new_zeros((*pictures.shape[:3], self.ops.input_channels), dtype=self.ops.precise.dtype)
        if self.spec.flip:
            pictures = pictures.flip(2)
        torch.addcmul(self._shift, pictures, self._gain, out=x[..., :3])
        return x.permute(0, 3, 1, 2)


def region_means(maps: Tensor, scales: Tensor | None = None) -> Tensor:
    """The rows of a pooled set, from maps as the store keeps them."""
    means = maps.mean((1, 2), dtype=torch.float32)
    if scales is not None:
        means = means * scales[:, None]
    return means.half()


def _as_uint8(maps: Tensor) -> Outputs:
    """Each map as bytes, and its scale. Only built-in maps are kept so: they follow a ReLU, so none is negative."""
    scales = maps.amax((1, 2, 3), keepdim=True).float() / 255
    rounded = (maps / scales.clamp_min(1e-30)).round_()
    return rounded.to(torch.uint8), scales.flatten()


def _build(spec: Spec, weights: Weights, ops: Ops) -> Network:
    if spec.architecture == TIMM:
        from pipeline.networks.timm_models import model  # importing timm takes seconds

        return model.network(spec, weights, ops)
    builder = pkgutil.resolve_name(ARCHITECTURES[spec.architecture].builder)
    return builder(weights, ops)


def _one_picture_at_a_time(network: Network) -> Network:
    return lambda x: torch.cat([network(picture) for picture in x.split(1)])
