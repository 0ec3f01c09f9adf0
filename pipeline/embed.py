"""Features and tags of pictures in memory, made as `extract` makes them, with no store."""

import functools
import json
import os
import stat
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFile

from pipeline.decoding import pillow
from pipeline.decoding.shard import Shard, item_in_memory
from pipeline.decoding.shared import JPEG_BYTES
from pipeline.inputs import formats
from pipeline.items import Item, Refusal, refusing, unreadable
from pipeline.networks.digest import version_of
from pipeline.specs import DEFAULT, Features, choose, split
from pipeline.tags import vocabulary
from pipeline.tags.vocabulary import Vocabulary
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import content_hash
from stores.manifest import DEFAULT_TAGS, EMBEDDING, Recipe
from stores.tags import Tag, to_tags

if TYPE_CHECKING:
    from pipeline.networks.resident import Resident

Picture: TypeAlias = StrPath | bytes | bytearray | memoryview | Image.Image
MOST_LOADED = 4  # choices of networks that stay in memory

_turn = threading.Lock()
_loaded: dict[str, "Resident"] = {}  # by what was asked for, and the most recently used last
_inherited: list["Resident"] = []  # from before a fork: their threads are gone, so they can be neither used nor closed


class UnusableImage(InputError):
    """The image at `index` has no features. `reason` is what `extract` would set it aside for."""

    def __init__(self, message: str, index: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.index, self.reason = index, reason


def embed(
    images: Iterable[Picture],
    features: Features | None = None,
    *,
    device: str | None = None,
    weights: StrPath | None = None,
    recipes: Mapping[str, Recipe] | None = None,
    vocabularies: StrPath | None = None,
) -> dict[str, Any]:
    """By feature set, a float16 array with one row for each image, or for tags one list for each image.

    `features`, `device` and `weights` are as in `extract`. With the `recipes` of a store or of a trained run, the sets
    are made as they were there, and are the default `features`. `vocabularies` is the folder that holds their tag sets'
    vocabularies. The networks stay loaded for the next call.
    """
    if isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise InputError("Give a list of images, as in embed([image]).")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks among GPUs.")
    recipes = dict(recipes or {})
    features = (recipes or DEFAULT) if features is None else features
    features = features if isinstance(features, str) else list(features)
    names = [name for name, _ in split(features)]
    tag_sets = [name for name in names if name == DEFAULT_TAGS or recipes.get(name, {}).get("kind") == "tags"]
    labels = {name: _vocabulary(name, recipes.get(name), vocabularies) for name in tag_sets}
    with _turn:
        networks = _networks(features, device, weights, recipes)
        with pillow.settings():
            arrays = _arrays(networks, list(images))
        tags = {name: _tags(known, arrays[EMBEDDING]) for name, known in labels.items()}
    wanted = names + [EMBEDDING] * bool(tags)
    return {name: tags[name] if name in tags else arrays[name] for name in wanted}


def content_of(image: Picture) -> str:
    """The content hash that a store would keep it under. A PIL image with no file behind it gets one of its pixels."""
    item = item_in_memory(())
    with refusing(item):
        if (data := _bytes_of(image)) is not None:
            return content_hash(data)
        assert isinstance(image, Image.Image)
        return _hash_of_pixels(image)
    raise _unusable([image], 0, str(item.reason))


def _hash_of_pixels(image: Image.Image) -> str:
    try:
        pixels = image.tobytes()
    except (OSError, ValueError) as error:
        raise unreadable(error) from None
    return content_hash(ascii((image.mode, image.size, image.getpalette(), image.info)).encode() + pixels)


def unload() -> None:
    """Free the memory of the networks that `embed` has loaded."""
    with _turn:
        while _loaded:
            _loaded.popitem()[1].close()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    _inherited.extend(_loaded.values())
    _loaded.clear()


os.register_at_fork(after_in_child=_after_fork)


def _networks(features: Features, device: str | None, weights: StrPath | None, recipes: dict) -> "Resident":
    from pipeline.networks.resident import Resident, Wanted

    weights = None if weights is None else Path(weights).expanduser().absolute()
    folder = os.getcwd() if any(source for _, source in split(features)) else None  # NAME=FOLDER may be relative
    key = json.dumps([split(features), folder, device, str(weights), recipes], sort_keys=True)
    networks = _loaded.pop(key, None)
    if networks is not None and networks.is_outdated():
        networks.close()
        networks = None
    if networks is None:
        specs = choose(features, None, recipes, weights)
        if len(_loaded) == MOST_LOADED:
            _loaded.pop(next(iter(_loaded))).close()
        networks = Resident(Wanted(specs, device, weights))
    _loaded[key] = networks
    return networks


def _arrays(networks: "Resident", images: list[Picture]) -> dict[str, np.ndarray]:
    specs = networks.setup.specs
    arrays = {name: np.empty((len(images), *spec.shape), np.float16) for name, spec in specs.items()}
    for start in range(0, len(images), networks.setup.shard_rows):
        some = images[start : start + networks.setup.shard_rows]
        with networks.shard() as shard:
            _decode(shard, some, tuple(specs))
            for index, item in enumerate(shard.items, start):
                if item.reason:
                    raise _unusable(images, index, item.reason)
            for name, (_, (rows, *scales)) in shard.compute().items():
                # 8-bit maps come back as a store would give them.
                arrays[name][start : start + len(some)] = rows * scales[0][:, None, None, None] if scales else rows
    for name, rows in arrays.items():
        if not (finite := np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))).all():
            raise _unusable(images, int(finite.argmin()), f"features not finite: {name} overflowed")
    return arrays


def _decode(shard: Shard, images: list[Picture], needs: tuple[str, ...]) -> None:
    """Add the images in their order. Files are decoded many at a time, as far as their bytes may be held at once."""
    pending: list[Item] = []
    for image in images:
        item = _screened(image, needs)
        is_pixels = not item.data and not item.reason
        if is_pixels or sum(other.size for other in pending) > JPEG_BYTES:
            shard.add(pending)
            pending = []
        if is_pixels and isinstance(image, Image.Image):
            shard.add_image(item, image)
        else:
            pending.append(item)
    shard.add(pending)


def _screened(image: Picture, needs: tuple[str, ...]) -> Item:
    """A picture with no file behind it gives an item with no bytes."""
    item = item_in_memory(needs)
    with refusing(item):
        if (data := _bytes_of(image)) is not None:
            formats.check_size(len(data))
            if not formats.image_format(data):
                raise formats.why_not_an_image(data, "")
            item = item_in_memory(needs, data)
    return item


def _bytes_of(image: Picture) -> bytes | None:
    try:
        if isinstance(image, Image.Image):
            return _file_behind(image)
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        if isinstance(image, str | os.PathLike):
            return _read(Path(image).expanduser())
    except (OSError, ValueError) as error:
        raise unreadable(error) from None
    raise Refusal(f"not an image: it is of type {type(image).__name__}, and not a path, bytes or a PIL image")


def _read(path: Path) -> bytes:
    state = path.stat()
    if not stat.S_ISREG(state.st_mode):
        raise Refusal("not an image: it is no ordinary file")
    formats.check_size(state.st_size)
    return path.read_bytes()


def _file_behind(image: Image.Image) -> bytes | None:
    """Of a picture that has been opened and nothing more. Its file can be screened, as its pixels could not be."""
    if not isinstance(image, ImageFile.ImageFile) or image.fp is None or not image.tile or image.tell():
        return None
    image.fp.seek(0)
    data = image.fp.read(formats.MAX_BYTES + 1)
    return data if formats.image_format(data) else None


def _unusable(images: list[Picture], index: int, reason: str) -> UnusableImage:
    image = images[index]
    name = f"images[{index}]" + (f", {os.fspath(image)!r}," if isinstance(image, str | os.PathLike) else "")
    return UnusableImage(f"{name} has no features ({reason}). Replace it, or leave it out.", index, reason)


def _vocabulary(name: str, recipe: Recipe | None, folder: StrPath | None) -> Vocabulary:
    """The one that a recipe names, or the default."""
    if recipe is None:
        return _load_vocabulary(vocabulary.DEFAULT, None)
    own = [] if folder is None else [Path(folder, f"{name}.safetensors").expanduser()]
    for path in filter(Path.exists, [*vocabulary.SHIPPED.values(), *own]):
        if _file_hash(path, version_of(path)) == recipe["vocabulary_hash"]:
            return _load_vocabulary(path, recipe["vocabulary_hash"])
    raise InputError(
        f"The vocabulary that {name} was made with is not {'a shipped one' if folder is None else f'in {folder}'}. "
        "Give `vocabularies` the folder that has it, which in a store is STORE/vocabularies."
    )


@functools.lru_cache(maxsize=16)
def _file_hash(path: Path, version: tuple[int, ...]) -> str:
    return content_hash(path.read_bytes())


@functools.lru_cache(maxsize=MOST_LOADED)
def _load_vocabulary(path: Path, file_hash: str | None) -> Vocabulary:
    return Vocabulary.load(path)


def _tags(labels: Vocabulary, embeddings: np.ndarray) -> list[list[Tag]]:
    return to_tags(pa.table(labels.tag(embeddings)))
