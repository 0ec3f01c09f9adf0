"""Finds, downloads and reads a timm model's config.json and safetensors file. Nothing here imports torch.

An origin says where they are: an absolute folder, or a name on the hub with an optional `@revision`.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from stores import hub
from stores.errors import InputError
from stores.files import StrPath, copy_file

OTHER_OWNER = "hf-hub:"  # as timm spells it. Without it, a mistyped folder could name a stranger's model.
_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
# timm would load other files for these, pickles among them, or build something that gives no features.
_FORBIDDEN_ARGUMENT = re.compile(r"pretrained.*|checkpoint_path|cache_dir|features_only")


class Config(NamedTuple):
    """The parts of config.json that decide what features the model gives."""

    model: dict[str, Any]  # what timm needs to build the network
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def origin_of(given: str) -> str:
    """The origin that a user means after `NAME=`."""
    if not given.startswith(("timm/", OTHER_OWNER)):
        return os.path.abspath(os.path.expanduser(given))
    origin = given.removeprefix(OTHER_OWNER)
    if not _ON_THE_HUB.fullmatch(origin):
        raise InputError(
            f"{given!r} is no name on the hub, such as timm/convnext_tiny.fb_in1k. A folder starts with ./"
        )
    return origin


def is_folder(origin: str) -> bool:
    return os.path.isabs(origin)


def repo_of(origin: str) -> str:
    """A name on the hub, without its revision."""
    return origin.partition("@")[0]


def local_folder(origin: str, weights: StrPath | None) -> Path | None:
    """Where the files belong on this machine. None stands for the hub."""
    if is_folder(origin) and (weights is None or os.path.isdir(origin)):
        return Path(origin)
    return None if weights is None else _place_in(weights, origin)


def _place_in(weights: StrPath, origin: str) -> Path:
    """The model's subfolder in a `--weights` folder."""
    subfolder = Path(origin).name if is_folder(origin) else repo_of(origin)
    return Path(weights, subfolder).expanduser()


def check_places(origins: Iterable[str], weights: StrPath) -> None:
    """Refuse two models that a `--weights` folder could not tell apart."""
    origin_at: dict[Path, str] = {}
    for origin in origins:
        place = _place_in(weights, origin)
        if origin_at.setdefault(place, origin) != origin:
            raise InputError(
                f"{origin_at[place]} and {origin} would have one place, {place}. Keep each in a folder with a name "
                "of its own, and give that as NAME=FOLDER."
            )


def require_original(origin: str, weights: StrPath | None) -> None:
    """Refuse to make a new set from a folder that is missing.

    The copy in `--weights` may be of any folder of that name, and a new set has no hash to tell them apart by.
    """
    if is_folder(origin) and weights is not None and not os.path.isdir(origin):
        raise InputError(
            f"There is no folder {origin}. Correct its name, or give its copy, as in NAME={_place_in(weights, origin)}."
        )


def fetch(origin: str, weights: StrPath | None, name: str) -> Path:
    """The path of `hub.CONFIG` or `hub.WEIGHTS`."""
    if not is_folder(origin):
        repo, _, revision = origin.partition("@")
        return hub.fetch_revision(repo, revision or "main", weights, [name]) / name
    folder = local_folder(origin, weights)
    if folder is None or not folder.is_dir():
        tried = origin if weights is None else f"{origin} or {folder}"
        raise InputError(
            f"There is no folder {tried}. Give the model's folder, as in "
            f"--features NAME=FOLDER, or its name on the hub, as in NAME=timm/MODEL or NAME={OTHER_OWNER}OWNER/MODEL."
        )
    return _file_in(folder, name)


def _file_in(folder: Path, name: str) -> Path:
    """A folder's only safetensors file counts as its weights, whatever its name."""
    if (folder / name).is_file():
        return folder / name
    others = sorted(folder.glob("*.safetensors")) if name == hub.WEIGHTS else []
    if len(others) > 1:
        raise InputError(f"{folder} has {len(others)} safetensors files. Rename the one to use to {hub.WEIGHTS}.")
    if not others:
        raise InputError(f"{folder} has no {name}. pool5 needs {hub.CONFIG} and safetensors: {hub.HOW_TO_SAVE}")
    return others[0]


def pinned(origin: str, weights: StrPath | None) -> str:
    """The origin with the hub's present commit, so that later runs get the same files."""
    if local_folder(origin, weights) is not None:
        return origin
    commit = fetch(origin, None, hub.CONFIG).parent.name  # the hub's cache names its folders so
    return f"{repo_of(origin)}@{commit}"


def download(origin: str, weights: StrPath) -> str:
    """Copy the model into a `--weights` folder. Returns its place there."""
    folder = _place_in(weights, origin)
    origin = pinned(origin, None)
    for name in (hub.CONFIG, hub.WEIGHTS):
        copy_file(fetch(origin, None, name), folder / name)
    return str(folder.relative_to(Path(weights).expanduser()))


def read_config(origin: str, weights: StrPath | None) -> Config:
    path = fetch(origin, weights, hub.CONFIG)
    try:
        return _parse(json.loads(path.read_bytes()), path)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} does not describe a timm model ({cause}). {hub.HOW_TO_SAVE}") from None


def _parse(fields: dict[str, Any], path: Path) -> Config:
    architecture = str(fields["architecture"])
    pretrained = fields.get("pretrained_cfg", fields)  # timm's first files had one level
    given_arguments = fields.get("model_args") or {}
    arguments = {name: value for name, value in given_arguments.items() if name != "num_classes"}
    channels, height, width = pretrained["input_size"]
    if size := arguments.get("img_size"):
        height, width = (size, size) if isinstance(size, int) else size
    channels = arguments.get("in_chans", channels)
    if channels != 3 or height != width or not isinstance(width, int) or width < 1:
        raise InputError(
            f"{path} asks for {channels} channels of {height} x {width} pixels. pool5 makes square RGB pictures only, "
            "so choose a model that takes them."
        )
    mean = tuple(map(float, pretrained["mean"]))
    std = tuple(map(float, pretrained["std"]))
    if len(mean) != 3 or len(std) != 3 or not all(std):
        raise ValueError("its mean and std must be three numbers each")
    model = {
        "architecture": architecture,
        "tag": pretrained.get("tag"),
        "fixed_input_size": bool(pretrained.get("fixed_input_size")),
        "model_args": arguments,
    }
    return Config(model, width, mean, std)


def check_arguments(arguments: dict[str, Any], origin: str) -> None:
    for name in arguments:
        if _FORBIDDEN_ARGUMENT.fullmatch(name):
            raise InputError(
                f"{origin} has {name} in its model_args, and pool5 will not pass that to timm. Take it out."
            )
