"""The built-in architectures. Nothing here imports torch, so a run with nothing new can check its weights quickly."""

from typing import NamedTuple

_KIND = r"\.(weight|bias|running_mean|running_var)"


class Architecture(NamedTuple):
    """Says how to build one family of networks from a safetensors file."""

    builder: str  # "module:function". The function takes `Weights` and `Ops`, and returns a `Network`.
    tensors: str = ".*"  # a pattern for the names that count in the weights' hash. Never change it after a release.


ARCHITECTURES = {
    "vgg": Architecture("pipeline.networks.cnn:vgg", rf"features\.\d+{_KIND}"),
    "resnet": Architecture("pipeline.networks.cnn:resnet", rf"(conv1|bn1|layer[1-4]\..*){_KIND}"),
    "inception": Architecture("pipeline.networks.cnn:inception", rf"(Conv2d|Mixed)_.*{_KIND}"),
    "siglip": Architecture("pipeline.networks.siglip:siglip", r"vision_model\..*(weight|bias|probe)"),
}
