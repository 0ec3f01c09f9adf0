"""The registry of built-in feature sets, and the way from the names that a user gives to their specs.

A new built-in backbone is one entry in `SPECS`.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.networks import digest
from pipeline.networks.spec import MEAN, ORIGIN, TIMM, Spec, network_of
from pipeline.networks.timm_models import files
from stores import hub, manifest
from stores.errors import InputError
from stores.files import StrPath
from stores.manifest import DEFAULT_TAGS, EMBEDDING, Recipe

DEFAULT = ("vgg16", "resnet50", DEFAULT_TAGS)
HALF = (0.5, 0.5, 0.5)  # as mean and std, it scales pixels to between -1 and 1
AS_MAP = ":map"
Features = str | Iterable[str]

SPECS = {  # the weights' name on the hub, a key of `ARCHITECTURES`, and the shape of one image's features
    "vgg16": Spec("timm/vgg16.tv_in1k", "vgg", (7, 7, 512)),
    "resnet18": Spec("timm/resnet18.tv_in1k", "resnet", (7, 7, 512)),
    "resnet34": Spec("timm/resnet34.tv_in1k", "resnet", (7, 7, 512)),
    "resnet50": Spec("timm/resnet50.tv_in1k", "resnet", (7, 7, 2048)),
    "resnet50-flip": Spec("timm/resnet50.tv_in1k", "resnet", (7, 7, 2048), flip=True),
    "resnet101": Spec("timm/resnet101.tv_in1k", "resnet", (7, 7, 2048)),
    "resnet152": Spec("timm/resnet152.tv_in1k", "resnet", (7, 7, 2048)),
    "inception": Spec("timm/inception_v3.tv_in1k", "inception", (2048,), side=299, mean=HALF, std=HALF),
    EMBEDDING: Spec(hub.SIGLIP, "siglip", (768,), mean=HALF, std=HALF),  # what `tags` is made from
}

# A set's name is also that of a folder in the store, and of a column that `export` writes.
_OWN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_STORE_FOLDERS = ("catalog", "tables", "vocabularies", "damaged")
_EXPORTED_COLUMNS = ("source", "path", "content_hash", "run", "key", "url", "caption")


class TimmChoice(NamedTuple):
    """A timm model that the user has given as `NAME=ORIGIN` or `NAME=ORIGIN:map`."""

    origin: str
    as_map: bool


def as_list(features: Features | None, default: Iterable[str] = ()) -> list[str]:
    """The entries of `--features`, which may be one text with commas or any iterable."""
    if features is None:
        return list(default)
    return features.split(",") if isinstance(features, str) else list(features)


def split(features: Features) -> list[tuple[str, str | None]]:
    """Each name that a user gave, and what follows its equals sign."""
    entries = []
    for given in as_list(features):
        name, equals, choice = given.partition("=")
        if given.strip():
            entries.append((name.strip().lower(), choice.strip() if equals else None))
    if not entries:
        raise InputError("--features names no feature set.")
    return entries


def is_tag_set(name: str, stored: dict[str, Recipe]) -> bool:
    return name == DEFAULT_TAGS or stored.get(name, {}).get("kind") == "tags"


def array_names(features: Features, stored: dict[str, Recipe]) -> list[str]:
    """The array sets behind the names that a user gave. A map brings its pooled set along, if the store has one."""
    names = [EMBEDDING if is_tag_set(name, stored) else name for name, _ in split(features)]
    pooled = [name + MEAN for name in names if name + MEAN in stored]
    return list(dict.fromkeys(names + pooled))


def _timm_choices(features: Features) -> dict[str, TimmChoice]:
    """The timm models in `features` by the name of the network, which for a pooled set is that of its map."""
    timm_choices: dict[str, TimmChoice] = {}
    for name, given in split(features):
        if given is None:
            continue
        network = name.removesuffix(MEAN)
        _check_own_name(network)
        model = given.removesuffix(AS_MAP)
        if not model:
            raise InputError(f"{name}= names no model. Write {name}=timm/MODEL or {name}=FOLDER.")
        choice = TimmChoice(files.origin_of(model), given.endswith(AS_MAP))
        if name.endswith(MEAN) and not choice.as_map:
            raise InputError(f"A name that ends in {MEAN} is the mean of a map. Add {AS_MAP}, or name it {network}.")
        if timm_choices.setdefault(network, choice) != choice:
            raise InputError(f"--features gives two models for {network}. Give each its own name.")
    return timm_choices


def _check_own_name(name: str) -> None:
    if not _OWN_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a feature set. Use up to 64 letters, digits, hyphens and underscores.")
    is_taken = name in (*SPECS, DEFAULT_TAGS, *_STORE_FOLDERS, *_EXPORTED_COLUMNS)
    if is_taken or name.startswith(f"{DEFAULT_TAGS}-") or name.endswith(MEAN):
        raise InputError(f"pool5 has its own use for the name {name}. Give your model another, such as mine.")


def choose(
    features: Features | None, dtype: str | None, stored: dict[str, Recipe], weights: StrPath | None = None
) -> dict[str, Spec]:
    """The spec of each array set that a run computes, checked against the recipes that the store has."""
    if dtype not in (None, "float16", "uint8"):
        raise InputError(f"Unknown dtype {dtype!r}. Choose float16 or uint8.")
    features = as_list(features, default=stored or DEFAULT)
    timm_choices = _timm_choices(features)
    if weights is not None:
        on_the_hub = [choice.origin for choice in timm_choices.values() if not files.is_folder(choice.origin)]
        files.check_places(on_the_hub, weights)
    specs = {}
    for name in array_names(features, stored):
        network = name.removesuffix(MEAN)
        spec = _network(network, timm_choices.get(network), stored, weights)
        if name.endswith(MEAN):
            if not spec.is_map:
                raise InputError(
                    f"There is no {name}, as {network} is a vector already and not a map. Ask for {network}."
                )
            spec = spec.pooled()
        elif spec.is_map:
            spec = replace(spec, dtype=_dtype_of_map(name, spec, dtype, stored))
        if name in stored:
            manifest.check_recipe(name, stored[name], {"dtype": spec.dtype})
        specs[name] = spec
    return specs


def _network(name: str, choice: TimmChoice | None, stored: dict[str, Recipe], weights: StrPath | None) -> Spec:
    """The network behind a set and its pooled set. It must match the recipe of each one that the store has."""
    recipes = {set_name: stored[set_name] for set_name in (name, name + MEAN) if set_name in stored}
    first_recipe = next(iter(recipes.values()), {})
    known = Spec.of_timm_recipe(first_recipe).unpooled() if TIMM in first_recipe else SPECS.get(name)
    spec = known if choice is None else _timm_model(choice, known, weights)
    if spec is None:
        raise _unknown(name, stored)
    for set_name, recipe in recipes.items():
        manifest.check_recipe(set_name, network_of(recipe), network_of(spec.recipe()))
        spec = replace(spec, weights_hash=recipe.get("weights_hash"))
    if recipes:
        _check_local_weights(spec, weights)
    return spec


def _check_local_weights(spec: Spec, weights: StrPath | None) -> None:
    """Refuse other weights than the store's. Missing ones are no fault yet, as a run with nothing new needs none."""
    folder = files.local_folder(spec.repo, weights)
    if folder is not None and any(folder.glob("*.safetensors")):
        digest.weights_hash(spec, spec.weights_file(weights))


def _unknown(name: str, stored: dict[str, Recipe]) -> InputError:
    own = [other for other, recipe in stored.items() if TIMM in recipe]
    choices = ", ".join(DEFAULT_TAGS if choice == EMBEDDING else choice for choice in (*SPECS, *own))
    return InputError(
        f"Unknown feature set {name!r}. Choose from: {choices}. NAME{MEAN} is the mean of a map, and "
        "NAME=timm/MODEL or NAME=FOLDER adds any timm model."
    )


def _timm_model(choice: TimmChoice, known: Spec | None, weights: StrPath | None) -> Spec:
    """The spec of a model that the user gave. `known` is what the store has under the same name."""
    if known and known.is_map != choice.as_map:
        has = "maps" if known.is_map else "pooled vectors"
        remedy = "Add" if known.is_map else "Leave out"
        raise InputError(
            f"The store has {has} under the name given to {choice.origin}. {remedy} {AS_MAP}, or rename it."
        )
    if known and not files.is_folder(choice.origin) and choice.origin in (known.repo, files.repo_of(known.repo)):
        return known  # at the store's revision, so that a nightly command outlives a change on the hub
    if not known:
        files.require_original(choice.origin, weights)
    origin = files.pinned(choice.origin, weights)
    config = files.read_config(origin, weights)
    spec = Spec(origin, TIMM, (), config.side, config.mean, config.std, timm=json.dumps(config.model))
    path = spec.weights_file(weights)
    spec = replace(spec, weights_hash=digest.weights_hash(spec, path))
    if known:
        return replace(spec, shape=known.shape)  # it can differ only if another field does
    from pipeline.networks.timm_models.model import row_shape

    return replace(spec, shape=row_shape(spec, path, choice.as_map))


def _dtype_of_map(name: str, spec: Spec, asked: str | None, stored: dict[str, Recipe]) -> str:
    if spec.architecture == TIMM:
        if asked == "uint8":
            raise InputError(
                f"8-bit maps hold no negative values, and {name} may have them. Extract it in a run without "
                "--dtype uint8. The store's other maps keep their dtype in every later run."
            )
        return "float16"
    if asked:
        return asked
    if name in stored:
        return stored[name]["dtype"]
    for other, recipe in stored.items():  # a new map is kept as the store's others are
        if other in SPECS and SPECS[other].is_map:
            return recipe["dtype"]
    return "float16"


def record_origins(root: Path, specs: dict[str, Spec]) -> None:
    """Record where a stored set's model now lies, if it has moved. The caller holds the store's lock."""
    origins = {name.removesuffix(MEAN): spec.repo for name, spec in specs.items() if spec.architecture == TIMM}
    updated = {}
    for name, recipe in manifest.recipes(root).items():
        network = name.removesuffix(MEAN)
        if network in origins:
            updated[name] = recipe | {ORIGIN: origins[network]}
    manifest.register_all(root, updated)


def download(folder: StrPath, features: Features | None = None) -> list[str]:
    """Fill a `--weights` folder for these feature sets, or for the usual ones and for training.

    Returns the subfolders that it wrote.
    """
    text_encoders = list(hub.TEXT_ENCODERS) if features is None else []
    features = as_list(features, default=(*DEFAULT, "inception"))
    timm_choices = _timm_choices(features)
    origins = [choice.origin for choice in timm_choices.values()]
    files.check_places(origins, folder)
    networks = [name.removesuffix(MEAN) for name in array_names(features, {})]
    built_in = [_network(name, None, {}, None).repo for name in networks if name not in timm_choices]
    repos = list(dict.fromkeys(built_in + text_encoders))
    pinned = [repo for repo in repos if repo in hub.PINNED]
    unpinned = [repo for repo in repos if repo not in hub.PINNED]
    hub.download(pinned, folder)
    return pinned + [files.download(origin, folder) for origin in dict.fromkeys(unpinned + origins)]
