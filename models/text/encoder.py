"""Frozen sentence embeddings: choosing a BERT-family encoder, and tokenising, batching and pooling for it."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from tokenizers import Tokenizer
from tqdm import tqdm

from models.devices import has_bfloat16, one_thread
from models.text.bert import Bert
from models.text.cache import Memo
from models.text.words import is_english
from stores import hub
from stores.errors import InputError

ENGLISH, MULTILINGUAL = hub.TEXT_ENCODERS
ALIASES = {"english": ENGLISH, "multilingual": MULTILINGUAL}
FILES = hub.PINNED[ENGLISH].files
TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 65_536}  # on a CPU, what stays in its cache
CHARACTERS_PER_TOKEN = 10  # far above any real text's; what lies beyond is never tokenised

Span = tuple[int, int]


def choose_encoder(setting: str | None, texts: Sequence[str]) -> str | None:
    """The encoder that a setting means for these training texts."""
    if setting is None or setting.lower() == "none":
        return None
    if setting.lower() == "auto":
        return ENGLISH if is_english(texts) else MULTILINGUAL
    return ALIASES.get(setting.lower(), setting)


def sentence_encoder(name: str, weights: Path | None, device: torch.device) -> "SentenceEncoder":
    """One encoder for the process while its files stand, so that folds, refits and comparisons embed a text once."""
    folder = _folder(name, weights)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise InputError(f"The encoder {folder} has no {missing[0]}. Give a whole model folder.")
    stats = ((folder / name).stat() for name in FILES)
    return _opened(folder, device, tuple((stat.st_size, stat.st_ctime_ns) for stat in stats))


@cache
def _folder(name: str, weights: Path | None) -> Path:
    if (repo := ALIASES.get(name.lower(), name)) in hub.TEXT_ENCODERS:
        return hub.fetch(repo, weights)
    if not Path(name).is_dir():
        raise InputError(f"There is no encoder {name!r}. Use english, multilingual, or the folder of a BERT encoder.")
    return Path(name)


@cache
def _opened(folder: Path, device: torch.device, stamps: tuple[tuple[int, int], ...]) -> "SentenceEncoder":
    return SentenceEncoder(folder, device)


class SentenceEncoder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        if (self.config["model_type"], self.config["hidden_act"]) != ("bert", "gelu"):
            raise InputError(f"The encoder {folder} is not a BERT model. Use one like {ENGLISH}.")
        self.folder = folder
        self.device = device
        self.dimension: int = self.config["hidden_size"]
        self.dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        if device.type == "cuda":
            self.dtype = torch.float16
        self.progress = False
        self.digest = _digest(folder)
        self.memo = Memo()

    def encode(self, texts: Sequence[str], max_tokens: int = 128) -> np.ndarray:
        """The mean of each text's token states: (texts, dimension), of unit length."""
        return self._remembered([(text, None) for text in texts], max_tokens, None)[:, 0]

    def encode_spans(
        self,
        texts: Sequence[str],
        spans: Sequence[Span],
        max_tokens: int = 128,
        layers: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `encode`, and also the mean within each span of characters, after `layers` layers.

        A long text is read through a window around its span.
        """
        means = self._remembered(list(zip(texts, spans, strict=True)), max_tokens, layers)
        return means[:, 0], means[:, -1]

    def _remembered(self, items: Sequence[tuple[str, Span | None]], max_tokens: int, layers: int | None) -> np.ndarray:
        max_tokens = min(max_tokens, self.config["max_position_embeddings"])
        salt = (self.digest, max_tokens, layers)
        keys = [xxhash.xxh3_128_digest(ascii((salt, item)).encode()) for item in items]
        if not keys:
            return np.zeros((0, 1, self.dimension), dtype=np.float32)
        by_key, new = dict(zip(keys, items, strict=True)), self.memo.missing(keys)
        hidden = None if self.progress and len(new) > 256 else True
        with tqdm(desc="embedding text", total=len(new), leave=False, disable=hidden) as bar:
            self.memo.fill(new, lambda part: self._embed([by_key[key] for key in part], max_tokens, layers, bar))
        means = self.memo.stack(keys).astype(np.float32)
        return means.reshape(len(keys), -1, self.dimension)

    def _embed(
        self, items: list[tuple[str, Span | None]], max_tokens: int, layers: int | None, bar: tqdm
    ) -> np.ndarray:
        """(items, 1 or 2 * dimension): the text's mean, then the span's if there are spans."""
        texts = self._tokenise(items, max_tokens)
        kinds = 1 if items[0][1] is None else 2
        means = np.empty((len(items), kinds * self.dimension), dtype=np.float16)
        network = self._network

        def embed(rows: np.ndarray) -> int:
            ids = np.zeros((len(rows), len(texts[rows[-1]][0])), dtype=np.int64)
            pools = np.zeros((len(rows), kinds, ids.shape[1]), dtype=np.float32)
            for i, (tokens, inside) in enumerate(texts[row] for row in rows):
                ids[i, : len(tokens)], pools[i, 0, : len(tokens)] = tokens, 1
                pools[i, -1, : len(inside)] = inside
            with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
                weights = torch.from_numpy(pools).to(self.device)
                mask = None if pools[:, 0].all() else weights[:, None, :1].bool()
                states = network(torch.from_numpy(ids).to(self.device), mask, layers)
                means[rows] = F.normalize(weights @ states.float(), dim=-1).flatten(1).cpu().numpy()
            return len(rows)

        batches = list(self._batches(np.array([len(ids) for ids, _ in texts])))
        if self.device.type == "cuda" or len(batches) < torch.get_num_threads():
            for rows in batches:
                bar.update(embed(rows))
        else:  # a batch to each core is faster than all cores on each batch
            with one_thread() as threads, ThreadPoolExecutor(threads) as pool:
                for count in pool.map(embed, batches):
                    bar.update(count)
        return means

    def _tokenise(self, items: list[tuple[str, Span | None]], max_tokens: int) -> list[tuple[list[int], list[bool]]]:
        """Each text's tokens, and which lie in its span. A long text is cut so as to keep the span."""
        reach = CHARACTERS_PER_TOKEN * max_tokens
        cuts = [max(0, span[0] - reach) if span else 0 for _, span in items]
        parts = [text[cut : (span[1] if span else 0) + reach] for (text, span), cut in zip(items, cuts, strict=True)]
        texts = []
        for encoding, (_, span), cut in zip(self._tokenizer.encode_batch(parts), items, cuts, strict=True):
            ids = encoding.ids
            inside = [start + cut < span[1] and end + cut > span[0] for start, end in encoding.offsets] if span else []
            if len(ids) > max_tokens:
                centred = inside.index(True) - max_tokens // 2 if any(inside) else 0
                first = 1 + min(max(centred, 0), len(ids) - max_tokens)
                kept = [0, *range(first, first + max_tokens - 2), -1]  # with the two special tokens
                ids, inside = [ids[i] for i in kept], inside and [inside[i] for i in kept]
            texts.append((ids, inside))
        return texts

    def _batches(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Rows of like length together, so that little is padded."""
        order = np.argsort(lengths, kind="stable")
        while len(order):
            size = max(1, TOKENS_PER_BATCH[self.device.type] // int(lengths[order[-1]]))
            yield order[-size:]
            order = order[:-size]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _network(self) -> Bert:
        return Bert(self.config, self.folder / hub.WEIGHTS, self.device, self.dtype)


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for name in FILES:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
