"""Embedding short texts with SigLIP's text tower, in the space of the store's `siglip` features."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from models.resources import Resources
from models.text.cache import EmbeddingCache
from pipeline.networks import digest
from pipeline.networks.ops.choice import ops_for
from pipeline.networks.siglip_text import TextTokenizer, text_network
from pipeline.networks.weights import Weights
from pipeline.specs import choose
from stores import hub, manifest

BATCH = 16
MAX_CHARACTERS = 500  # far more than fit into the tower's tokens


class SiglipTexts:
    """Keeps the text tower loaded, and embeds each text only once. A text that is too long is cut."""

    def __init__(self, folder: Path, device: torch.device, weights_hash: str) -> None:
        self.weights_hash = weights_hash
        self.network = text_network(Weights(folder / hub.WEIGHTS), ops_for(device))
        self.tokenizer = TextTokenizer(folder)
        self.cache = EmbeddingCache()

    def embed(self, texts: Sequence[str], progress: bool = False) -> np.ndarray:
        """(texts, channels), of unit length."""
        texts = [text[:MAX_CHARACTERS].lower() for text in texts]
        keys = [xxhash.xxh3_128_digest(ascii((self.weights_hash, text)).encode()) for text in texts]
        texts_by_key = dict(zip(keys, texts, strict=True))

        def embed_keys(some_keys: list[bytes]) -> np.ndarray:
            return self._compute([texts_by_key[key] for key in some_keys], progress)

        return self.cache.get(keys, embed_keys).astype(np.float32)

    def _compute(self, texts: list[str], progress: bool) -> np.ndarray:
        tokens = self.tokenizer.tokens(texts, cut=True)
        # On a CPU each batch size keeps its own copy of the weights, so the last few texts go one at a time.
        full_batches, left_over = divmod(len(texts), BATCH)
        batches = tokens.split([BATCH] * full_batches + [1] * left_over)
        shown = tqdm(batches, "embedding with SigLIP", leave=False, delay=2, disable=None if progress else True)
        return torch.cat([self.network(batch) for batch in shown]).half().cpu().numpy()


def embed_with_siglip(texts: Sequence[str], resources: Resources) -> np.ndarray:
    """The texts' embeddings. Other weights than the run's are refused, for both of SigLIP's towers."""
    (spec,) = choose([manifest.EMBEDDING], None, dict(resources.pictures.recipes)).values()
    folder = _folder(resources.weights)
    digest.weights_hash(spec, folder / hub.WEIGHTS)
    weights_hash = _text_tower_hash(folder)
    resources.encoders.pin(hub.SIGLIP, weights_hash, folder)
    return _shared_tower(folder, resources.device, weights_hash).embed(texts, resources.progress)


def _text_tower_hash(folder: Path) -> str:
    tokenizer = folder / "tokenizer.json"
    tensors_hash = digest.tensors_hash(folder / hub.WEIGHTS, r"text_model\..*")
    return tensors_hash + _file_hash(tokenizer, digest.version_of(tokenizer))


@cache
def _file_hash(path: Path, version: tuple[int, ...]) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


@cache
def _folder(weights: Path | None) -> Path:
    return hub.fetch(hub.SIGLIP, weights)


@cache
def _shared_tower(folder: Path, device: torch.device, weights_hash: str) -> SiglipTexts:
    """One tower for the whole process, so that folds, the refit and later calls share it and its cache."""
    return SiglipTexts(folder, device, weights_hash)
