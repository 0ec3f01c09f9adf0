"""From the names that a user gives to the feature sets that they mean.

A new built-in backbone is one entry here and one in stores.hub.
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
HALF = (0.5, 0.5, 0.5)
AS_MAP = ":map"
Features = str | Iterable[str]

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

# A set's name is also that of a folder in the store, and of a column that `export` writes.
_OWN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_STORE_FOLDERS = ("catalog", "tables", "vocabularies", "damaged")
_EXPORTED_COLUMNS = ("source", "path", "content_hash", "run", "key", "url", "caption")


class Source(NamedTuple):
    """What follows `NAME=`."""

    origin: str
    as_map: bool


def split(features: Features) -> list[tuple[str, str | None]]:
    """Each name that a user gave, and what follows its equals sign."""
    entries = []
    for given in features.split(",") if isinstance(features, str) else features:
        name, equals, source = given.partition("=")
        if given.strip():
            entries.append((name.strip().lower(), source.strip() if equals else None))
    if not entries:
        raise InputError("--features names no feature set.")
    return entries


def array_names(features: Features, stored: dict[str, Recipe]) -> list[str]:
    """The array sets behind the names that a user gave. A stored pooled set keeps step with its map."""
    names = []
    for name, _ in split(features):
        is_tags = name == DEFAULT_TAGS or stored.get(name, {}).get("kind") == "tags"
        names.append(EMBEDDING if is_tags else name)
    return list(dict.fromkeys(names + [name + MEAN for name in names if name + MEAN in stored]))


def _sources(features: Features) -> dict[str, Source]:
    """By the name of the network, which for a pooled set is that of its map."""
    sources: dict[str, Source] = {}
    for name, given in split(features):
        if given is None:
            continue
        network = name.removesuffix(MEAN)
        _check_own_name(network)
        if not given.removesuffix(AS_MAP):
            raise InputError(f"{name}= names no model. Write {name}=timm/MODEL or {name}=FOLDER.")
        source = Source(files.origin_of(given.removesuffix(AS_MAP)), given.endswith(AS_MAP))
        if name != network and not source.as_map:
            raise InputError(f"A name that ends in {MEAN} is the mean of a map. Add {AS_MAP}, or name it {network}.")
        if sources.setdefault(network, source) != source:
            raise InputError(f"--features gives two models for {network}. Give each its own name.")
    return sources


def _check_own_name(name: str) -> None:
    if not _OWN_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a feature set. Use up to 64 letters, digits, hyphens and underscores.")
    is_taken = name in (*SPECS, DEFAULT_TAGS, *_STORE_FOLDERS, *_EXPORTED_COLUMNS)
    if is_taken or name.startswith(f"{DEFAULT_TAGS}-") or name.endswith(MEAN):
        raise InputError(f"pool5 has its own use for the name {name}. Give your model another, such as mine.")


def choose(
    features: Features | None, dtype: str | None, stored: dict[str, Recipe], weights: StrPath | None = None
) -> dict[str, Spec]:
    """What a run computes, checked against the recipes that the store has."""
    if dtype not in (None, "float16", "uint8"):
        raise InputError(f"Unknown dtype {dtype!r}. Choose float16 or uint8.")
    features = (stored or DEFAULT) if features is None else features
    features = features if isinstance(features, str) else list(features)
    sources, specs = _sources(features), {}
    if weights is not None:
        files.check_places([s.origin for s in sources.values() if not files.is_folder(s.origin)], weights)
    for name in array_names(features, stored):
        network = name.removesuffix(MEAN)
        spec = _network(network, sources.get(network), stored, weights)
        if name != network and not spec.is_map:
            raise InputError(f"There is no {name}, as {network} is a vector already and not a map. Ask for {network}.")
        if name != network:
            spec = spec.pooled()
        elif spec.is_map:
            spec = replace(spec, dtype=_dtype_of_map(name, spec, dtype, stored))
        if name in stored:
            manifest.check_recipe(name, stored[name], {"dtype": spec.dtype})
        specs[name] = spec
    return specs


def _network(name: str, source: Source | None, stored: dict[str, Recipe], weights: StrPath | None) -> Spec:
    """The network behind a set and its pooled set, held to whichever of the two the store has."""
    relatives = {other: stored[other] for other in (name, name + MEAN) if other in stored}
    recipe = next(iter(relatives.values()), {})
    known = Spec.of_timm_recipe(recipe).unpooled() if TIMM in recipe else SPECS.get(name)
    spec = known if source is None else _timm_model(source, known, weights)
    if spec is None:
        raise _unknown(name, stored)
    for other, recipe in relatives.items():
        manifest.check_recipe(other, network_of(recipe), network_of(spec.recipe()))
        spec = replace(spec, weights_hash=recipe.get("weights_hash"))
    folder = files.local_folder(spec.repo, weights)
    if relatives and folder is not None and any(folder.glob("*.safetensors")):  # with nothing new, none are needed
        digest.weights_hash(spec, spec.weights_file(weights))
    return spec


def _unknown(name: str, stored: dict[str, Recipe]) -> InputError:
    own = [other for other, recipe in stored.items() if TIMM in recipe]
    choices = ", ".join(DEFAULT_TAGS if choice == EMBEDDING else choice for choice in (*SPECS, *own))
    return InputError(
        f"Unknown feature set {name!r}. Choose from: {choices}. NAME{MEAN} is the mean of a map, and "
        "NAME=timm/MODEL or NAME=FOLDER adds any timm model."
    )


def _timm_model(source: Source, known: Spec | None, weights: StrPath | None) -> Spec:
    """`known` is what the store has under the same name."""
    if known and known.is_map != source.as_map:
        has, remedy = ("maps", "Add") if known.is_map else ("pooled vectors", "Leave out")
        raise InputError(
            f"The store has {has} under the name given to {source.origin}. {remedy} {AS_MAP}, or rename it."
        )
    if known and not files.is_folder(source.origin) and source.origin in (known.repo, known.repo.partition("@")[0]):
        return known  # at the store's revision, so that a nightly command outlives a change on the hub
    if not known:
        files.require_original(source.origin, weights)
    origin = files.pinned(source.origin, weights)
    config = files.read_config(origin, weights)
    spec = Spec(origin, TIMM, (), config.side, config.mean, config.std, timm=json.dumps(config.model))
    path = spec.weights_file(weights)
    spec = replace(spec, weights_hash=digest.weights_hash(spec, path))
    if known:
        return replace(spec, shape=known.shape)  # it can differ only if another field does
    from pipeline.networks.timm_models.model import row_shape

    return replace(spec, shape=row_shape(spec, path, source.as_map))


def _dtype_of_map(name: str, spec: Spec, asked: str | None, stored: dict[str, Recipe]) -> str:
    if spec.architecture == TIMM:
        if asked == "uint8":
            raise InputError(
                f"8-bit maps hold no negative values, and {name} may have them. Extract it in a run without "
                "--dtype uint8. The store's other maps keep their dtype in every later run."
            )
        return "float16"
    built_in = [recipe for other, recipe in stored.items() if other in SPECS and SPECS[other].is_map]
    usual = built_in[0]["dtype"] if built_in else "float16"
    return asked or (stored[name]["dtype"] if name in stored else usual)


def note_origins(root: Path, specs: dict[str, Spec]) -> None:
    """Record where a stored set's model now lies, if it has moved. The caller holds the store's lock."""
    stored = manifest.recipes(root)
    models = {name.removesuffix(MEAN): spec.repo for name, spec in specs.items() if spec.architecture == TIMM}
    names = [name for name in stored if name.removesuffix(MEAN) in models]
    manifest.register_all(root, {name: stored[name] | {ORIGIN: models[name.removesuffix(MEAN)]} for name in names})


def download(folder: StrPath, features: Features | None = None) -> list[str]:
    """Fill a `--weights` folder for these feature sets, or for the usual ones and for training."""
    repos = list(hub.TEXT_ENCODERS) if features is None else []
    features = (*DEFAULT, "inception") if features is None else features
    features = features if isinstance(features, str) else list(features)
    sources = _sources(features)
    files.check_places([source.origin for source in sources.values()], folder)
    networks = [name.removesuffix(MEAN) for name in array_names(features, {})]
    built_in = [_network(name, None, {}, None).repo for name in networks if name not in sources]
    repos = list(dict.fromkeys(built_in + repos))
    hub.download(repos, folder)
    return repos + [files.download(origin, folder) for origin in dict.fromkeys(s.origin for s in sources.values())]
