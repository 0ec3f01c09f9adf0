"""Frozen sentence embeddings from a BERT-family model, without the seconds of importing transformers."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from tqdm import tqdm

from models.devices import has_bfloat16
from models.text import is_english
from stores import hub
from stores.errors import InputError

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ALIASES = {"english": ENGLISH, "multilingual": MULTILINGUAL}
FILES = ("config.json", "tokenizer.json", "model.safetensors")
TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 65_536}  # on a CPU, what stays in its cache
TEXTS_PER_PASS = 8192  # tokenised together; bounds the tokenizer's memory
CHARACTERS_PER_TOKEN = 10  # far above any real text's; what lies beyond is never tokenised
MEMO_LIMIT = 500_000  # embeddings kept within a process

Span = tuple[int, int]


def choose_encoder(setting: str | None, texts: Sequence[str]) -> str | None:
    """The encoder that a setting means for these training texts."""
    if setting is None or setting.lower() == "none":
        return None
    if setting.lower() == "auto":
        return ENGLISH if is_english(texts) else MULTILINGUAL
    return ALIASES.get(setting.lower(), setting)


@cache
def sentence_encoder(name: str, weights: Path | None, device: torch.device) -> "SentenceEncoder":
    """One encoder for the process, so that folds, refits and comparisons embed each text once."""
    if (repo := ALIASES.get(name.lower(), name)) in hub.TEXT_ENCODERS:
        return SentenceEncoder(hub.fetch(repo, weights), device)
    if not Path(name).is_dir():
        raise InputError(f"There is no encoder {name!r}. Use english, multilingual, or the folder of a BERT encoder.")
    return SentenceEncoder(Path(name), device)


class SentenceEncoder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise InputError(f"The encoder {folder} has no {missing[0]}. Give a whole model folder.")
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
        self._memo: dict[bytes, np.ndarray] = {}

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
        salt = (str(self.folder), (self.folder / FILES[-1]).stat().st_mtime, max_tokens, layers)
        keys = [xxhash.xxh3_128_digest(ascii((salt, item)).encode()) for item in items]
        if len(self._memo) > MEMO_LIMIT:
            self._memo.clear()
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in self._memo}
        order = list(new)
        hidden = None if self.progress and len(new) > 256 else True
        with tqdm(desc="embedding text", total=len(new), leave=False, disable=hidden) as bar:
            for start in range(0, len(new), TEXTS_PER_PASS):
                self._memo |= _through_disk(
                    order[start : start + TEXTS_PER_PASS],
                    lambda part: self._embed([new[k] for k in part], max_tokens, layers, bar),
                )
        if not keys:
            return np.zeros((0, 1, self.dimension), dtype=np.float32)
        means = np.stack([self._memo[key] for key in keys]).astype(np.float32)
        return means.reshape(len(keys), -1, self.dimension)

    def _embed(
        self, items: list[tuple[str, Span | None]], max_tokens: int, layers: int | None, bar: tqdm
    ) -> np.ndarray:
        """(items, 1 or 2 * dimension): the text's mean, then the span's if there are spans."""
        texts = self._tokenise(items, max_tokens)
        kinds = 1 if items[0][1] is None else 2
        means = np.empty((len(items), kinds * self.dimension), dtype=np.float16)
        for rows in self._batches(np.array([len(ids) for ids, _ in texts])):
            ids = np.zeros((len(rows), len(texts[rows[-1]][0])), dtype=np.int64)
            pools = np.zeros((len(rows), kinds, ids.shape[1]), dtype=np.float32)
            for i, (tokens, inside) in enumerate(texts[row] for row in rows):
                ids[i, : len(tokens)], pools[i, 0, : len(tokens)] = tokens, 1
                pools[i, -1, : len(inside)] = inside
            with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
                weights = torch.from_numpy(pools).to(self.device)
                mask = None if pools[:, 0].all() else weights[:, None, :1].bool()
                states = self._forward(torch.from_numpy(ids).to(self.device), mask, layers)
                means[rows] = F.normalize(weights @ states.float(), dim=-1).flatten(1).cpu().numpy()
            bar.update(len(rows))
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

    def _forward(self, ids: Tensor, mask: Tensor | None, layers: int | None) -> Tensor:
        w = self._weights

        def linear(x: Tensor, name: str) -> Tensor:
            return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

        def norm(x: Tensor, name: str) -> Tensor:
            scale, bias = w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"]
            return F.layer_norm(x, x.shape[-1:], scale, bias, self.config["layer_norm_eps"])

        x = w["embeddings.word_embeddings.weight"][ids]
        x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = norm(x + w["embeddings.token_type_embeddings.weight"][0], "embeddings")
        for number in range(self.config["num_hidden_layers"])[:layers]:
            layer = f"encoder.layer.{number}"
            q, k, v = (
                linear(x, f"{layer}.attention.self.{part}")
                .unflatten(-1, (self.config["num_attention_heads"], -1))
                .transpose(1, 2)
                for part in ("query", "key", "value")
            )
            mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            inner = F.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output")
        return x

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        tensors = load_file(self.folder / "model.safetensors")
        return {k.removeprefix("bert."): v.to(self.device, self.dtype) for k, v in tensors.items()}


def _through_disk(keys: list[bytes], embed: Callable[[list[bytes]], np.ndarray]) -> dict[bytes, np.ndarray]:
    """Embed these, by way of the folder that POOL5_TEXT_CACHE names if it is set."""
    if not (folder := os.environ.get("POOL5_TEXT_CACHE")):
        return dict(zip(keys, embed(keys), strict=True))
    os.makedirs(folder, exist_ok=True)
    with closing(sqlite3.connect(Path(folder, "embeddings.sqlite"), timeout=60)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB)")
        found = {
            key: np.frombuffer(value, np.float16)
            for key in keys
            for (value,) in database.execute("SELECT value FROM vectors WHERE key = ?", (key,))
        }
        if missing := [key for key in keys if key not in found]:
            found |= zip(missing, embed(missing), strict=True)
            with database:
                rows = ((key, found[key].tobytes()) for key in missing)
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
    return found
