"""Computes the features and tags of pictures in memory, as `extract` would, with no store."""

import functools
import os
import stat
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
from pipeline.networks.engine_cache import MOST_LOADED, EngineCache
from pipeline.specs import DEFAULT, Features, as_list, is_tag_set, split
from pipeline.tags import vocabulary
from pipeline.tags.vocabulary import Vocabulary
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import content_hash
from stores.manifest import EMBEDDING, Recipe
from stores.tags import Tag, to_tags

if TYPE_CHECKING:
    from pipeline.networks.in_process import InProcessEngine

Picture: TypeAlias = StrPath | bytes | bytearray | memoryview | Image.Image

_engines = EngineCache()


class UnusableImage(InputError):
    """The image at `index` has no features. `reason` is what `extract` would set it aside for."""

    def __init__(self, message: str, index: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.index = index
        self.reason = reason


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
    features = as_list(features, default=recipes or DEFAULT)
    names = [name for name, _ in split(features)]
    tag_sets = {name: _vocabulary(name, recipes.get(name), vocabularies) for name in names if is_tag_set(name, recipes)}
    with _engines.using(features, device, weights, recipes) as engine:
        with pillow.settings():
            arrays = _arrays(engine, list(images))
        tags = {name: _tags(labels, arrays[EMBEDDING]) for name, labels in tag_sets.items()}
    if tags:
        names.append(EMBEDDING)
    return {name: tags[name] if name in tags else arrays[name] for name in names}


def content_hash_of(image: Picture) -> str:
    """The content hash that a store would keep it under. A PIL image with no file behind it gets one of its pixels."""
    item = item_in_memory(())
    with refusing(item):
        data = _bytes_of(image)
        if data is not None:
            return content_hash(data)
        assert isinstance(image, Image.Image)
        return _hash_of_pixels(image)
    raise _unusable([image], 0, str(item.reason))


def _hash_of_pixels(image: Image.Image) -> str:
    try:
        pixels = image.tobytes()
    except (OSError, ValueError) as error:
        raise unreadable(error) from None
    header = ascii((image.mode, image.size, image.getpalette(), image.info))
    return content_hash(header.encode() + pixels)


def unload() -> None:
    """Free the memory of the networks that `embed` has loaded."""
    _engines.clear()


def _arrays(engine: "InProcessEngine", images: list[Picture]) -> dict[str, np.ndarray]:
    """Each array set's features, computed a shard at a time."""
    specs = engine.setup.specs
    arrays = {name: np.empty((len(images), *spec.shape), np.float16) for name, spec in specs.items()}
    for start in range(0, len(images), engine.setup.shard_rows):
        part = slice(start, start + engine.setup.shard_rows)
        with engine.shard() as shard:
            _decode(shard, images[part], tuple(specs))
            for index, item in enumerate(shard.items, start):
                if item.reason:
                    raise _unusable(images, index, item.reason)
            for name, (_, outputs) in shard.compute().items():
                arrays[name][part] = _scaled(*outputs)
    for name, rows in arrays.items():
        is_finite = np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))
        if not is_finite.all():
            raise _unusable(images, int(is_finite.argmin()), f"features not finite: {name} overflowed")
    return arrays


def _scaled(rows: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """8-bit maps come back as a store would give them."""
    return rows if scales is None else rows * scales[:, None, None, None]


def _decode(shard: Shard, images: list[Picture], needs: tuple[str, ...]) -> None:
    """Add the images in their order. Files are decoded many at a time, as far as their bytes may be held at once."""
    pending: list[Item] = []
    for image in images:
        item = _screened(image, needs)
        has_no_file = not item.data and not item.reason
        pending_bytes = sum(other.size for other in pending)
        if has_no_file or pending_bytes > JPEG_BYTES:
            shard.add(pending)
            pending = []
        if has_no_file and isinstance(image, Image.Image):
            shard.add_image(item, image)
        else:
            pending.append(item)
    shard.add(pending)


def _screened(image: Picture, needs: tuple[str, ...]) -> Item:
    """An item with the image's bytes, or with a reason to refuse it, or with neither if no file is behind it."""
    item = item_in_memory(needs)
    with refusing(item):
        data = _bytes_of(image)
        if data is not None:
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
    """The bytes of a PIL image that has only been opened. They can be screened, as its pixels could not be."""
    if not isinstance(image, ImageFile.ImageFile) or image.fp is None:
        return None
    is_loaded = not image.tile
    is_past_first_frame = image.tell() > 0
    if is_loaded or is_past_first_frame:
        return None
    image.fp.seek(0)
    data = image.fp.read(formats.MAX_BYTES + 1)
    return data if formats.image_format(data) else None


def _unusable(images: list[Picture], index: int, reason: str) -> UnusableImage:
    image = images[index]
    name = f"images[{index}]"
    if isinstance(image, str | os.PathLike):
        name += f", {os.fspath(image)!r},"
    return UnusableImage(f"{name} has no features ({reason}). Replace it, or leave it out.", index, reason)


def _vocabulary(name: str, recipe: Recipe | None, folder: StrPath | None) -> Vocabulary:
    """The vocabulary that a recipe names, or the default if there is no recipe."""
    if recipe is None:
        return _load_vocabulary(vocabulary.DEFAULT, None)
    candidates = list(vocabulary.SHIPPED.values())
    if folder is not None:
        candidates.append(Path(folder, f"{name}.safetensors").expanduser())
    for path in candidates:
        if path.exists() and _file_hash(path, version_of(path)) == recipe["vocabulary_hash"]:
            return _load_vocabulary(path, recipe["vocabulary_hash"])
    where = "a shipped one" if folder is None else f"in {folder}"
    raise InputError(
        f"The vocabulary that {name} was made with is not {where}. "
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
