"""Finds the images of a store that are closest to a text or to another image."""

import heapq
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
COPIES_TRIED = 100  # of the files with one content, to find one that still exists
MANTISSA_SHIFT = 13  # float32 has 23 bits of mantissa, and float16 has 10
BIAS_DIFFERENCE = 112  # their exponents have biases of 127 and 15
SIGN_COPIES = 0x70000000  # the bits that widening an int16 fills with its sign, after that shift


class Hit(NamedTuple):
    """One image that a search found."""

    score: float  # cosine
    path: str | None  # of one file with this content; None once every such file has been overwritten
    content_hash: str
    files: int  # how many have this content

    def describe(self) -> str:
        name = self.path or self.content_hash
        name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)  # a name must not steer the terminal
        copies = f"  ({self.files:,} files)" if self.files > 1 else ""
        return f"{self.score:6.3f}  {name}{copies}"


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
    embeddings = reader.arrays(manifest.EMBEDDING)
    if not len(embeddings) and not embeddings.damage:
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

    def hits(current: Catalog) -> list[Hit]:
        return [_hit(current, key, score) for key, score in best.items()]

    return store.current_catalog().retrying(hits)


def _best(
    embeddings: ArraySet, shards: list[str], query: np.ndarray, top: int, removed: frozenset[str]
) -> dict[str, float]:
    """The `top` highest cosines by content hash, best first."""
    if damage := embeddings.damage:
        raise damage[0]

    def best_in_shard(name: str) -> tuple[np.ndarray, np.ndarray]:
        shard = embeddings.shard(name)
        scores = _cosines(shard.map().features, query)
        rows = np.flatnonzero(~removals.among(shard.keys, removed)) if removed else np.arange(len(scores))
        if len(rows) > top:
            rows = rows[np.argpartition(-scores[rows], top)[:top]]
        return shard.keys[rows], scores[rows]

    best: dict[str, float] = {}
    score_to_beat = -np.inf
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        for keys, scores in pool.map(best_in_shard, shards):
            is_better = scores > score_to_beat
            if not is_better.any():
                continue
            better_keys = keys[is_better].astype(str).tolist()
            better_scores = np.clip(scores[is_better], -1, 1).tolist()
            best.update(zip(better_keys, better_scores, strict=True))
            best = dict(heapq.nlargest(top, best.items(), key=lambda pair: pair[1]))
            if len(best) == top:
                score_to_beat = min(best.values())
    return best


def _cosines(embeddings: np.ndarray, query: np.ndarray) -> np.ndarray:
    """The dot product of each float16 row with the query.

    numpy widens float16 slowly. Moving its bits into a float32 is exact, but for a factor that the query makes up for.
    """
    scaled_query = query * np.float32(2.0**BIAS_DIFFERENCE)
    half_bits = embeddings.view(np.int16)
    scores = np.empty(len(embeddings), np.float32)
    buffer = np.empty((BLOCK, len(query)), np.int32)
    for start in range(0, len(embeddings), BLOCK):
        bits = buffer[: len(embeddings) - start]
        bits[:] = half_bits[start : start + BLOCK]
        bits <<= MANTISSA_SHIFT
        bits &= ~SIGN_COPIES
        np.vecdot(bits.view(np.float32), scaled_query, out=scores[start : start + BLOCK])
    return scores


def _hit(current: Catalog, key: str, score: float) -> Hit:
    """The hit for one content. Its path is of a file that still exists, if one of the newest few does."""
    copies = current.index.find(packed([key]))
    newest = np.argsort(copies.files, kind="stable")[-COPIES_TRIED:]
    (matches,) = current.matches(Hits(*(column[newest] for column in copies)), 1)
    stored_paths = [match.path for match in matches if match.status == catalog.STORED]
    existing_paths = [path for path in stored_paths if presence.may_be_there(path)]
    path = next(iter(existing_paths or stored_paths), None)
    not_looked_at = len(copies.files) - len(matches)
    return Hit(round(score, 4), path, key, files=len(stored_paths) + not_looked_at)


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
        key = content_hash(data)
        if store.arrays(manifest.EMBEDDING).has([key])[0]:
            return store.select(manifest.EMBEDDING, [key]).read()[0]
        with pillow.settings():
            screen(data)  # before the network loads
        (embedding,) = embed([data], manifest.EMBEDDING, weights=weights, recipes=store.recipes)[manifest.EMBEDDING]
    except (Refusal, OSError, UnusableImage) as error:
        reason = error.reason if isinstance(error, UnusableImage) else error
        raise InputError(f"Cannot use {image} ({reason}). Give --like a whole, readable image.") from None
    return embedding
