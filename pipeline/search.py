"""Finding the images of a store that are closest to a text or to another image."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.inputs import formats
from pipeline.items import Refusal
from pipeline.specs import SPECS
from stores import FeatureStore, catalog, manifest, removals
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import KeyIndex, as_keys, content_hash
from stores.names import full_path
from stores.sets import ArraySet
from stores.shards import ArrayShard

BLOCK = 128  # rows whose float32 form stays in the CPU's cache
THREADS = 8


class Hit(NamedTuple):
    score: float  # cosine
    path: str | None  # of one file with this content; None once every such file has been overwritten
    content_hash: str
    files: int  # how many have this content

    def describe(self) -> str:
        name = self.path or self.content_hash
        name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)  # a name must not steer the terminal
        return f"{self.score:6.3f}  {name}" + (f"  ({self.files:,} files)" if self.files > 1 else "")


def search(
    store: StrPath,
    text: str | None = None,
    like: StrPath | None = None,
    top: int = 10,
    weights: StrPath | None = None,
) -> list[Hit]:
    """The closest images, best first. `like` is an image file, or else a reference to an image in the store."""
    if (text is None) == (like is None):
        raise InputError('Give either a text or an image: `pool5 search "red bicycle"` or `pool5 search --like IMAGE`.')
    if top < 1:
        raise InputError(f"--top is {top}. Ask for at least 1 image.")
    reader = FeatureStore(store)
    if not reader.arrays(manifest.EMBEDDING).shards and not reader.arrays(manifest.EMBEDDING).damage:
        raise InputError(f"The store {reader.root} holds no embeddings yet. Run `pool5 extract --features tags`.")
    query = _embed_text(reader, str(text), weights) if like is None else _embed_image(reader, like, weights)
    return nearest(reader, query, top)


def nearest(store: FeatureStore, query: np.ndarray, top: int) -> list[Hit]:
    """Compare the query with every embedding. There is no index to go stale, and nothing is approximate."""
    embeddings = store.arrays(manifest.EMBEDDING)
    query = query.astype(np.float32)
    query /= np.linalg.norm(query)
    scores, keys = _scan(embeddings, query), embeddings.keys
    if removed := sorted(removals.read(store.root)):  # an interrupted `remove` may have left their rows
        kept = ~KeyIndex(as_keys(removed)).has(keys)
        scores, keys = scores[kept], keys[kept]
    best: dict[str, float] = {}
    for row in np.argsort(-scores):
        best.setdefault(keys[row].decode(), float(np.clip(scores[row], -1, 1)))
        if len(best) == top:
            break
    store.select(manifest.EMBEDDING, list(best)).read()  # the scan skips checksums; those of the hits must hold
    return _with_paths(store, best)


def _scan(embeddings: ArraySet, query: np.ndarray) -> np.ndarray:
    # numpy widens float16 slowly. Moving its bits into a float32 is exact, but for a factor that the query takes.
    scaled = query * np.float32(2.0**112)

    def scan(shard: ArrayShard) -> np.ndarray:
        halves = shard.map().features.view(np.int16)
        scores, buffer = np.empty(len(halves), np.float32), np.empty((BLOCK, len(query)), np.int32)
        for start in range(0, len(halves), BLOCK):
            bits = buffer[: len(halves) - start]
            bits[:] = halves[start : start + BLOCK]
            bits <<= 13
            bits &= ~0x70000000  # the copies of the sign bit
            np.vecdot(bits.view(np.float32), scaled, out=scores[start : start + BLOCK])
        return scores

    while True:
        if embeddings.damage:
            raise embeddings.damage[0]
        try:
            with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
                return np.concatenate([np.empty(0, np.float32), *pool.map(scan, embeddings.shards)])
        except FileNotFoundError:  # compacted since the listing
            embeddings.refresh()


def _with_paths(store: FeatureStore, scores: dict[str, float]) -> list[Hit]:
    table = store.catalog(["source", "path", "content_hash", "status"])
    table = table.filter(pc.is_in(table["content_hash"], pa.array(scores, pa.string())))
    table = table.filter(pc.equal(table["status"], catalog.STORED))
    groups = table.group_by("content_hash", use_threads=False).aggregate(
        [("source", "first"), ("path", "first"), ("path", "count")]
    )
    found = {
        row["content_hash"]: (full_path(row["source_first"], row["path_first"]), row["path_count"])
        for row in groups.to_pylist()
    }
    hits = []
    for key, score in scores.items():
        path, files = found.get(key, (None, 0))
        hits.append(Hit(round(score, 4), path, key, files))
    return hits


def _embed_text(store: FeatureStore, text: str, weights: StrPath | None) -> np.ndarray:
    if not any(character.isalnum() for character in text):
        raise InputError(f'{text!r} has no words to search for. Describe the picture, as in "red bicycle".')
    from pipeline.networks.siglip_text import TextTower

    return TextTower.for_store(store, weights).embed([text, f"a photo of {text}"]).sum(axis=0)


def _embed_image(store: FeatureStore, image: StrPath, weights: StrPath | None) -> np.ndarray:
    if not os.path.isfile(image):
        if store.resolve([image])[0] is None:
            raise InputError(f"{str(image)!r} is neither a file nor an image in the store {store.root}.")
        return store.features(manifest.EMBEDDING, [image])[0]
    try:
        formats.check_size(os.path.getsize(image))
        data = Path(image).read_bytes()
        if store.arrays(manifest.EMBEDDING).index.has([key := content_hash(data)])[0]:
            return store.select(manifest.EMBEDDING, [key]).read()[0]
        with pillow.settings():
            (pixels,) = pillow.resized(data, screen(data), [SPECS[manifest.EMBEDDING].side])
    except (Refusal, OSError) as error:
        raise InputError(f"Cannot use {image} ({error}). Give --like a whole, readable image.") from None

    import torch

    from pipeline.networks.siglip_text import vision_tower

    (embeddings,) = vision_tower(store, weights)(torch.from_numpy(pixels[None]))
    return embeddings[0].numpy()
