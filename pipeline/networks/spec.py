"""What one feature set is made with, and the recipe that says so in a store or a run."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.networks.timm_models import files
from stores import hub
from stores.files import StrPath
from stores.manifest import Recipe

TIMM = "timm"  # the architecture of every model that timm builds
MEAN = "-mean"  # ends the name of a pooled set
ORIGIN = "origin"  # the one field of a recipe that need not match: a model's files may move
PREFERRED = ("resnet50", "vgg16", "resnet101", "resnet152", "resnet34", "resnet18", "inception")  # best first


@dataclass(frozen=True)
class Spec:
    """A network, its preprocessing, and the rows that the store keeps of it."""

    repo: str  # the weights' name on the hub, or the origin of a timm model
    architecture: str  # a key of architectures.ARCHITECTURES, or TIMM
    shape: tuple[int, ...]
    side: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    flip: bool = False
    dtype: str = "float16"
    timm: str = ""  # JSON: what timm needs to build the model
    mean_over: tuple[int, ...] = ()  # for a pooled set, the height and width of its map
    weights_hash: str | None = None  # the only weights that may be used, once that is settled

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype == "float16" else 1)

    @property
    def is_map(self) -> bool:
        return len(self.shape) == 3

    def pooled(self) -> "Spec":
        """The spec of this map's mean over its regions."""
        return replace(self, shape=self.shape[2:], mean_over=self.shape[:2], dtype="float16")

    def unpooled(self) -> "Spec":
        """The spec of what the network itself gives, before any mean."""
        return replace(self, shape=self.mean_over + self.shape, mean_over=())

    def weights_file(self, weights: StrPath | None) -> Path:
        """The path of the weights, which are downloaded if need be."""
        if self.architecture == TIMM or self.repo not in hub.PINNED:
            return files.fetch(self.repo, weights, hub.WEIGHTS)
        return hub.fetch(self.repo, weights, [hub.WEIGHTS]) / hub.WEIGHTS

    def recipe(self) -> Recipe:
        network = {ORIGIN: self.repo, TIMM: json.loads(self.timm)} if self.timm else {"weights": self.repo}
        optional = {"mean_over": list(self.mean_over), "weights_hash": self.weights_hash}
        return {
            "kind": "array",
            **network,
            "picture": "upright sRGB over white, first frame",
            "resize": f"whole to {self.side}x{self.side}, bilinear, antialiased",
            "flip": self.flip,
            "mean": list(self.mean),
            "std": list(self.std),
            "shape": list(self.shape),
            "dtype": self.dtype,
            **({"side": self.side} if self.timm else {}),
            **{field: value for field, value in optional.items() if value},
        }

    @classmethod
    def of_timm_recipe(cls, recipe: Recipe) -> "Spec":
        return cls(
            repo=recipe[ORIGIN],
            architecture=TIMM,
            shape=tuple(recipe["shape"]),
            side=recipe["side"],
            mean=tuple(recipe["mean"]),
            std=tuple(recipe["std"]),
            timm=json.dumps(recipe[TIMM]),
            mean_over=tuple(recipe.get("mean_over", ())),
        )


def map_and_mean(name: str) -> tuple[str, str]:
    """The names of a set of maps and of its pooled set, given either one."""
    map_name = name.removesuffix(MEAN)
    return map_name, map_name + MEAN


def by_preference(recipes: Mapping[str, Recipe]) -> list[str]:
    """The backbones among these feature sets, best first. A map comes before its mean.

    A timm model that the user chose to add comes second only to ResNet-50.
    """
    own = [name for name, recipe in recipes.items() if TIMM in recipe]
    backbones = [PREFERRED[0], *own, *PREFERRED[1:]]
    names = [name for backbone in backbones for name in map_and_mean(backbone)]
    return [name for name in dict.fromkeys(names) if name in recipes]


def network_of(recipe: Recipe) -> Recipe:
    """The part of a recipe that a map and its pooled set have in common."""
    common = {field: value for field, value in recipe.items() if field not in (ORIGIN, "dtype", "mean_over")}
    if "mean_over" in recipe:
        common["shape"] = recipe["mean_over"] + recipe["shape"]
    return common


def networks_for(specs: dict[str, Spec]) -> dict[str, Spec]:
    """What must run for these sets. A pooled set shares the network of its map, under the map's name."""
    maps = {name.removesuffix(MEAN): spec.unpooled() for name, spec in specs.items() if spec.mean_over}
    return maps | {name: spec for name, spec in specs.items() if not spec.mean_over}
