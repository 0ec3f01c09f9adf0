"""The feature sets that `extract` can make. A new backbone is one entry here and one in stores.hub."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stores import hub, manifest
from stores.errors import InputError
from stores.files import StrPath
from stores.manifest import DEFAULT_TAGS, EMBEDDING, Recipe

DEFAULT = ("vgg16", "resnet50", DEFAULT_TAGS)
HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Spec:
    repo: str
    architecture: str  # a key of networks.backbone.ARCHITECTURES
    shape: tuple[int, ...]
    side: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    flip: bool = False
    dtype: str = "float16"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype == "float16" else 1)

    def recipe(self) -> Recipe:
        """All of the recipe but the hash of the weights, which takes loading them."""
        return {
            "kind": "array",
            "weights": self.repo,
            "picture": "upright sRGB over white, first frame",
            "resize": f"whole to {self.side}x{self.side}, bilinear, antialiased",
            "flip": self.flip,
            "mean": list(self.mean),
            "std": list(self.std),
            "shape": list(self.shape),
            "dtype": self.dtype,
        }


SPECS = {
    "vgg16": Spec("timm/vgg16.tv_in1k", "vgg16", (7, 7, 512)),
    "resnet18": Spec("timm/resnet18.tv_in1k", "resnet", (7, 7, 512)),
    "resnet34": Spec("timm/resnet34.tv_in1k", "resnet", (7, 7, 512)),
    "resnet50": Spec("timm/resnet50.tv_in1k", "resnet", (7, 7, 2048)),
    "resnet50-flip": Spec("timm/resnet50.tv_in1k", "resnet", (7, 7, 2048), flip=True),
    "resnet101": Spec("timm/resnet101.tv_in1k", "resnet", (7, 7, 2048)),
    "resnet152": Spec("timm/resnet152.tv_in1k", "resnet", (7, 7, 2048)),
    "inception": Spec("timm/inception_v3.tv_in1k", "inception", (2048,), side=299, mean=HALF, std=HALF),
    EMBEDDING: Spec(hub.SIGLIP, "siglip", (768,), mean=HALF, std=HALF),  # what `tags` is made from
}


def array_names(features: str | Iterable[str], stored: dict[str, Recipe]) -> list[str]:
    """The array sets behind the names that a user gave."""
    names = []
    for given in features.split(",") if isinstance(features, str) else features:
        name = given.strip().lower()
        if name == DEFAULT_TAGS or stored.get(name, {}).get("kind") == "tags":
            name = EMBEDDING
        if name and name not in SPECS:
            choices = ", ".join(DEFAULT_TAGS if choice == EMBEDDING else choice for choice in SPECS)
            raise InputError(f"Unknown feature set {given!r}. Choose from: {choices}.")
        names.append(name)
    if not any(names):
        raise InputError("--features names no feature set.")
    return list(dict.fromkeys(filter(None, names)))


def choose(features: str | Iterable[str] | None, dtype: str | None, stored: dict[str, Recipe]) -> dict[str, Spec]:
    """What a run computes, checked against the recipes that the store has."""
    if dtype not in (None, "float16", "uint8"):
        raise InputError(f"Unknown dtype {dtype!r}. Choose float16 or uint8.")
    usual = next((recipe["dtype"] for recipe in stored.values() if len(recipe.get("shape", ())) == 3), "float16")
    specs = {}
    for name in array_names((stored or DEFAULT) if features is None else features, stored):
        spec = SPECS[name]
        if len(spec.shape) == 3:
            spec = replace(spec, dtype=dtype or stored.get(name, {}).get("dtype", usual))
        if name in stored:
            manifest.check_recipe(name, stored[name], spec.recipe())
        specs[name] = spec
    return specs


def download(folder: StrPath, features: str | Iterable[str] | None = None) -> list[str]:
    """Fill a `--weights` folder for these feature sets, or for the usual ones and for training."""
    names = array_names((*DEFAULT, "inception") if features is None else features, {})
    repos = list(dict.fromkeys([SPECS[name].repo for name in names] + [*(hub.TEXT_ENCODERS * (features is None))]))
    hub.download(repos, folder)
    return repos
