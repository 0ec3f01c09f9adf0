"""Frozen sentence encoders: choosing one, opening it, and embedding each text only once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from models.text.cache import EmbeddingCache
from models.text.embedding import Embedder, Item, Span
from models.text.words import is_english
from stores import hub
from stores.errors import InputError

ENGLISH, MULTILINGUAL = hub.TEXT_ENCODERS
ALIASES = {"english": ENGLISH, "multilingual": MULTILINGUAL}
FILES = hub.PINNED[ENGLISH].files
TEXTS_FOR_A_BAR = 256  # fewer are embedded with no progress bar


def choose_encoder(setting: str | None, texts: Sequence[str]) -> str | None:
    """The encoder that a setting means for these training texts."""
    if setting is None or setting.lower() == "none":
        return None
    if setting.lower() == "auto":
        return ENGLISH if is_english(texts) else MULTILINGUAL
    return ALIASES.get(setting.lower(), setting)


@dataclass(frozen=True)
class SentenceEncoder:
    """Turns texts into vectors of unit length, through a cache."""

    embedder: Embedder
    digest: str  # of the model's files
    cache: EmbeddingCache = field(default_factory=EmbeddingCache)
    progress: bool = False
    keep_all: bool = False  # let the cache grow past its limit

    @classmethod
    def open(cls, folder: Path, device: torch.device) -> "SentenceEncoder":
        return cls(Embedder(folder, device), _digest(folder))

    @property
    def dimension(self) -> int:
        return self.embedder.dimension

    def encode(self, texts: Sequence[str], max_tokens: int = 128) -> np.ndarray:
        """(texts, dimension): the mean of each text's token states."""
        means = self._means([(text, None) for text in texts], max_tokens, None)
        return means[:, 0]

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Span], max_tokens: int = 128, layers: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean over each whole text, and the mean within its span of characters, after `layers` layers.

        A long text is read through a window around its span.
        """
        means = self._means(list(zip(texts, spans, strict=True)), max_tokens, layers)
        return means[:, 0], means[:, -1]

    def _means(self, items: Sequence[Item], max_tokens: int, layers: int | None) -> np.ndarray:
        """(items, 1 or 2, dimension) in float32."""
        if not items:
            return np.zeros((0, 1, self.dimension), dtype=np.float32)
        max_tokens = min(max_tokens, self.embedder.most_tokens)
        settings = (self.digest, max_tokens, layers)
        keys = [xxhash.xxh3_128_digest(ascii((settings, item)).encode()) for item in items]
        items_by_key = dict(zip(keys, items, strict=True))
        missing = self.cache.count_missing(keys)
        hidden = None if self.progress and missing > TEXTS_FOR_A_BAR else True
        with tqdm(desc="embedding text", total=missing, leave=False, disable=hidden) as bar:

            def embed(some_keys: list[bytes]) -> np.ndarray:
                return self.embedder.embed([items_by_key[key] for key in some_keys], max_tokens, layers, bar)

            means = self.cache.get(keys, embed, self.keep_all)
        return means.astype(np.float32).reshape(len(keys), -1, self.dimension)


class TextEncoders:
    """Opens a run's sentence encoders, and pins each to the hash that its files had when the run first used it."""

    def __init__(
        self, weights: Path | None, device: torch.device, progress: bool, hashes: Mapping[str, str] | None
    ) -> None:
        self.weights = weights
        self.device = device
        self.progress = progress
        self.hashes = dict(hashes or {})  # by the encoder's name; saved with the run
        self._keep_all = False

    def open(self, name: str) -> SentenceEncoder:
        """`name` is english, multilingual, their name on the hub, or a folder."""
        folder = _folder(name, self.weights)
        encoder = _shared_encoder(folder, self.device, _file_stamps(folder))
        self.pin(name, encoder.digest, folder)
        return replace(encoder, progress=self.progress, keep_all=self._keep_all)

    def pin(self, name: str, digest: str, folder: Path) -> None:
        """Record an encoder's hash, or refuse it if the run has recorded another."""
        if self.hashes.setdefault(name, digest) != digest:
            raise InputError(
                f"The files of the text encoder in {folder} are not those that the run was trained with. "
                "Restore them, or train again."
            )

    @contextmanager
    def caching(self) -> Iterator[None]:
        """Within the block, no embedding is dropped. Training reads the same texts in every fold and the refit."""
        self._keep_all = True
        try:
            yield
        finally:
            self._keep_all = False


@cache
def _folder(name: str, weights: Path | None) -> Path:
    repo = ALIASES.get(name.lower(), name)
    if repo in hub.TEXT_ENCODERS:
        return hub.fetch(repo, weights)
    if not Path(name).is_dir():
        raise InputError(f"There is no encoder {name!r}. Use english, multilingual, or the folder of a BERT encoder.")
    return Path(name)


def _file_stamps(folder: Path) -> tuple[tuple[int, int], ...]:
    stamps = []
    for name in FILES:
        if not (folder / name).is_file():
            raise InputError(f"The encoder {folder} has no {name}. Give a whole model folder.")
        stat = (folder / name).stat()
        stamps.append((stat.st_size, stat.st_ctime_ns))
    return tuple(stamps)


@cache
def _shared_encoder(folder: Path, device: torch.device, stamps: tuple[tuple[int, int], ...]) -> SentenceEncoder:
    """One encoder for the whole process until its files change, so that the runs of `compare` share its cache."""
    return SentenceEncoder.open(folder, device)


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for name in FILES:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
