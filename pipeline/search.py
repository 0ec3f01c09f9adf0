"""Finding the images of a store that are closest to a text or to another image."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.embed import UnusableImage, embed
from pipeline.inputs import formats, presence
from pipeline.items import Refusal
from stores import FeatureStore, catalog, manifest, removals
from stores.catalog.reader import Catalog
from stores.errors import InputError
from stores.files import StrPath
from stores.index import Hits
from stores.keys import content_hash, packed
from stores.sets import ArraySet

BLOCK = 128  # rows whose float32 form stays in the CPU's cache
THREADS = 4  # each maps a whole shard
COPIES_TRIED = 100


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
    if not len(reader.arrays(manifest.EMBEDDING)) and not reader.arrays(manifest.EMBEDDING).damage:
        raise InputError(f"The store {reader.root} holds no embeddings yet. Run `pool5 extract --features tags`.")
    query = _embed_text(reader, str(text), weights) if like is None else _embed_image(reader, like, weights)
    return nearest(reader, query, top)


def nearest(store: FeatureStore, query: np.ndarray, top: int) -> list[Hit]:
    """Compare the query with every embedding. There is no index to go stale, and nothing is approximate."""
    embeddings = store.arrays(manifest.EMBEDDING)
    query = query.astype(np.float32)
    query /= np.linalg.norm(query)
    removed = removals.read(store.root)  # an interrupted `remove` may have left their rows
    best = embeddings.retrying(lambda index: _best(embeddings, list(index.files), query, top, removed))
    store.select(manifest.EMBEDDING, list(best)).read()  # the scan skips checksums; those of the hits must hold
    return store.current_catalog().retrying(lambda now: [_hit(now, key, score) for key, score in best.items()])


def _best(
    embeddings: ArraySet, shards: list[str], query: np.ndarray, top: int, removed: frozenset[str]
) -> dict[str, float]:
    if damage := embeddings.damage:
        raise damage[0]

    def scan(name: str) -> tuple[np.ndarray, np.ndarray]:
        shard = embeddings.shard(name)
        scores = _cosines(shard.map().features, query)
        rows = np.flatnonzero(~removals.among(shard.keys, removed)) if removed else np.arange(len(scores))
        rows = rows[np.argpartition(-scores[rows], top)[:top]] if len(rows) > top else rows
        return shard.keys[rows], scores[rows]

    best: dict[str, float] = {}
    worst = -np.inf
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        for keys, scores in pool.map(scan, shards):
            if (better := scores > worst).any():
                best |= zip(keys[better].astype(str).tolist(), np.clip(scores[better], -1, 1).tolist(), strict=True)
                best = dict(sorted(best.items(), key=lambda pair: -pair[1])[:top])
                worst = min(best.values()) if len(best) == top else worst
    return best


def _cosines(halves: np.ndarray, query: np.ndarray) -> np.ndarray:
    # numpy widens float16 slowly. Moving its bits into a float32 is exact, but for a factor that the query takes.
    scaled = query * np.float32(2.0**112)
    halves = halves.view(np.int16)
    scores, buffer = np.empty(len(halves), np.float32), np.empty((BLOCK, len(query)), np.int32)
    for start in range(0, len(halves), BLOCK):
        bits = buffer[: len(halves) - start]
        bits[:] = halves[start : start + BLOCK]
        bits <<= 13
        bits &= ~0x70000000  # the copies of the sign bit
        np.vecdot(bits.view(np.float32), scaled, out=scores[start : start + BLOCK])
    return scores


def _hit(now: Catalog, key: str, score: float) -> Hit:
    """With the path of a file that is still there, if one of the newest few is."""
    hits = now.index.find(packed([key]))
    newest = np.argsort(hits.files, kind="stable")[-COPIES_TRIED:]
    (matches,) = now.matches(Hits(*(column[newest] for column in hits)), 1)
    paths = [match.path for match in matches if match.status == catalog.STORED]
    present = list(filter(presence.may_be_there, paths))
    return Hit(round(score, 4), next(iter(present or paths), None), key, len(hits.files) - len(matches) + len(paths))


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
        if store.arrays(manifest.EMBEDDING).has([key := content_hash(data)])[0]:
            return store.select(manifest.EMBEDDING, [key]).read()[0]
        with pillow.settings():
            screen(data)  # before the network loads
        (embedding,) = embed([data], manifest.EMBEDDING, weights=weights, recipes=store.recipes)[manifest.EMBEDDING]
    except (Refusal, OSError, UnusableImage) as error:
        reason = error.reason if isinstance(error, UnusableImage) else error
        raise InputError(f"Cannot use {image} ({reason}). Give --like a whole, readable image.") from None
    return embedding
