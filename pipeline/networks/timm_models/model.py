"""Builds a timm model from timm's own code and a safetensors file."""

import functools
import inspect
import json
import math
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from pipeline.networks.fallback import first_line
from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.ops.plain import Network, Ops
from pipeline.networks.spec import Spec
from pipeline.networks.timm_models import files
from pipeline.networks.timm_models.packed import pack_layers
from pipeline.networks.weights import Weights
from stores.errors import InputError

TRAINING_HEADS = ("AuxLogits", "head_dist")  # Inception's second classifier, and a distilled model's


def network(spec: Spec, weights: Weights, ops: Ops) -> Network:
    model = _loaded(spec, weights)
    features = functools.partial(_last_map if spec.is_map else _pooled_vector, model)
    if isinstance(ops, OneDnnOps):
        pack_layers(model, ops, spec.side)
        return _with_autocast(features) if ops.dtype == torch.bfloat16 else features

    # In float32 the model is left as timm has it, since that is what the other variants are checked against.
    layout = torch.contiguous_format if ops.dtype == torch.float32 else torch.channels_last
    model.to(ops.device, ops.dtype)
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=layout)
    return lambda x: features(x.to(ops.dtype).contiguous(memory_format=layout))


def _with_autocast(features: Network) -> Network:
    def in_bfloat16(x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):  # one for each call, as it holds the calling thread's state
            return features(x)

    return in_bfloat16


@functools.cache  # `spec` has the hash of the weights
def row_shape(spec: Spec, path: Path, as_map: bool) -> tuple[int, ...]:
    """The shape of the model's last map, or of its pooled vector. Only running the model tells."""
    model = _loaded(spec, Weights(path))
    features = _last_map if as_map else _pooled_vector
    picture = torch.zeros(1, 3, spec.side, spec.side)
    try:
        with torch.inference_mode():
            shape = tuple(features(model, picture).shape[1:])
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise _no_such_output(spec, as_map, first_line(error)) from None
    if len(shape) != (3 if as_map else 1):
        raise _no_such_output(spec, as_map, f"its output has the shape {shape}")
    return shape


def _no_such_output(spec: Spec, as_map: bool, cause: str) -> InputError:
    if as_map:
        return InputError(f"{spec.repo} gives no map ({cause}). Leave out :map, to store its pooled vector.")
    return InputError(f"{spec.repo} gives no pooled vector ({cause}). Check its config.json, or try adding :map.")


def _pooled_vector(model: Any, x: Tensor) -> Tensor:
    return model(x)


def _last_map(model: Any, x: Tensor) -> Tensor:
    """(pictures, rows, columns, channels). A transformer's class and register tokens are left out."""
    features = model.forward_features(x)
    if not isinstance(features, Tensor):
        raise ValueError("it ends in several")
    if features.dim() == 4:
        is_channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
        return features if is_channels_last else features.permute(0, 2, 3, 1)
    tokens = features.shape[1] - getattr(model, "num_prefix_tokens", 0)
    side = math.isqrt(tokens)
    if side < 2 or tokens - side * side > 1:  # not every model declares its class token
        raise ValueError("its tokens form no grid")
    return features[:, -side * side :].unflatten(1, (side, side))


def _loaded(spec: Spec, weights: Weights) -> nn.Module:
    """The model without its classifier. Every other tensor must be in both model and file, so none stays random."""
    model = _created(spec)
    tensors = timm.models.clean_state_dict(weights.as_stored())
    convert = getattr(inspect.getmodule(model), "checkpoint_filter_fn", None)  # for files of an earlier timm
    try:
        if convert and _mismatch(model, tensors):
            tensors = convert(tensors, model)
        problem = _mismatch(model, tensors)
        if not problem:
            model.load_state_dict(tensors, strict=False)
            return model.eval().requires_grad_(False)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split())[:300]
    raise InputError(
        f"{weights.path} does not fit the model in its config.json: {problem}. "
        "Correct the architecture and model_args there."
    )


def _created(spec: Spec) -> nn.Module:
    """The model with random weights."""
    settings = json.loads(spec.timm)
    architecture = settings["architecture"]
    arguments = settings["model_args"]
    files.check_arguments(arguments, spec.repo)
    if architecture not in timm.list_models():  # so that it names nothing for timm to fetch
        raise InputError(
            f"{spec.repo} has the architecture {architecture!r}, which timm {timm.__version__} does not know. "
            "Upgrade timm, or correct config.json. No code from a model's folder or from the hub is run."
        )
    overlay = {name: settings[name] for name in ("tag", "fixed_input_size")}
    overlay["input_size"] = (3, spec.side, spec.side)
    try:
        with torch.random.fork_rng(devices=[]):  # the first weights are random, and a caller may have set a seed
            return timm.create_model(architecture, pretrained_cfg_overlay=overlay, num_classes=0, **arguments)
    except (RuntimeError, AssertionError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"timm cannot build {spec.repo} ({first_line(error)}). Correct the model_args in its config.json."
        ) from None


def _mismatch(model: Any, tensors: dict[str, Tensor]) -> str | None:
    """The first difference between the names of the model's tensors and of these, in words."""
    classifiers = model.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    heads = {name.partition(".")[0] for name in (*classifiers, *TRAINING_HEADS)}
    needed = model.state_dict()
    for name in needed:
        if name not in tensors and not name.endswith("num_batches_tracked"):
            return f"it has no tensor {name}"
    for name in tensors:
        if name not in needed and name.partition(".")[0] not in heads:
            return f"the model has no place for its tensor {name}"
    return None
