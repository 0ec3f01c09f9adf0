"""Running a sentence encoder on texts: tokenising them, batching them and pooling the token states."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from tqdm import tqdm

from models.devices import one_thread
from models.text.bert import Bert
from pipeline.networks.device import has_bfloat16
from stores import hub
from stores.errors import InputError

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 65_536}  # on a CPU, what stays in its cache
CHARACTERS_PER_TOKEN = 10  # far above any real text's; what lies beyond is never tokenised
SPECIAL_TOKENS = 2  # one at the start of a text, and one at its end

Span = tuple[int, int]  # start and end, in characters
Item = tuple[str, Span | None]  # a text, and the part of it that gets a mean of its own


class Tokens(NamedTuple):
    """One tokenised text."""

    ids: list[int]
    in_span: list[bool]  # for each token; empty if the text has no span


class Embedder:
    """The tokenizer and the network in one model folder. Both are loaded when a text is first embedded."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        if self.config["model_type"] != "bert" or self.config["hidden_act"] != "gelu":
            raise InputError(f"The encoder {folder} is not a BERT model. Use one like {hub.TEXT_ENCODERS[0]}.")
        self.folder = folder
        self.device = device
        self.dimension: int = self.config["hidden_size"]
        self.most_tokens: int = self.config["max_position_embeddings"]
        if device.type == "cuda":
            self.dtype = torch.float16
        else:
            self.dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32

    def embed(self, items: list[Item], max_tokens: int, layers: int | None, bar: tqdm) -> np.ndarray:
        """Float16, a row for each item: the mean of the text's token states, then the span's if there are spans."""
        texts = self._tokenise(items, max_tokens)
        _, first_span = items[0]
        means_per_text = 1 if first_span is None else 2
        means = np.empty((len(items), means_per_text * self.dimension), dtype=np.float16)
        network = self._network  # loaded here, and not by several threads at once

        def embed_batch(rows: np.ndarray) -> int:
            means[rows] = self._means(network, [texts[row] for row in rows], means_per_text, layers)
            return len(rows)

        batches = list(self._batches(np.array([len(text.ids) for text in texts])))
        if self.device.type == "cuda" or len(batches) < torch.get_num_threads():
            for rows in batches:
                bar.update(embed_batch(rows))
        else:  # a batch to each core is faster than all cores on each batch
            with one_thread() as threads, ThreadPoolExecutor(threads) as pool:
                for count in pool.map(embed_batch, batches):
                    bar.update(count)
        return means

    def _means(self, network: Bert, texts: list[Tokens], means_per_text: int, layers: int | None) -> np.ndarray:
        longest = max(len(text.ids) for text in texts)
        ids = np.zeros((len(texts), longest), dtype=np.int64)
        pooling = np.zeros((len(texts), means_per_text, longest), dtype=np.float32)  # 1 for each token in a mean
        for row, text in enumerate(texts):
            ids[row, : len(text.ids)] = text.ids
            pooling[row, 0, : len(text.ids)] = 1
            pooling[row, -1, : len(text.in_span)] = text.in_span
        is_padded = not pooling[:, 0].all()
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            weights = torch.from_numpy(pooling).to(self.device)
            mask = weights[:, None, :1].bool() if is_padded else None
            states = network(torch.from_numpy(ids).to(self.device), mask, layers)
            return F.normalize(weights @ states.float(), dim=-1).flatten(1).cpu().numpy()

    def _tokenise(self, items: list[Item], max_tokens: int) -> list[Tokens]:
        reach = CHARACTERS_PER_TOKEN * max_tokens
        windows = [_window(text, span, reach) for text, span in items]
        encodings = self._tokenizer.encode_batch([text for text, _ in windows])
        texts = []
        for encoding, (_, span) in zip(encodings, windows, strict=True):
            in_span = [start < span[1] and end > span[0] for start, end in encoding.offsets] if span else []
            texts.append(_shortened(Tokens(encoding.ids, in_span), max_tokens))
        return texts

    def _batches(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Rows of like length go together, longest first, so that little is padded."""
        order = np.argsort(lengths, kind="stable")
        while len(order):
            longest = int(lengths[order[-1]])
            size = max(1, TOKENS_PER_BATCH[self.device.type] // longest)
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


def _window(text: str, span: Span | None, reach: int) -> Item:
    """The characters within `reach` of the span, or of the text's start, and where the span lies in them."""
    if span is None:
        return text[:reach], None
    start, end = span
    cut = max(0, start - reach)
    return text[cut : end + reach], (start - cut, end - cut)


def _shortened(text: Tokens, max_tokens: int) -> Tokens:
    """At most `max_tokens`, around the span if there is one. The special tokens stay."""
    excess = len(text.ids) - max_tokens
    if excess <= 0:
        return text
    skipped = text.in_span.index(True) - max_tokens // 2 if any(text.in_span) else 0
    first = 1 + min(max(skipped, 0), excess)
    kept = [0, *range(first, first + max_tokens - SPECIAL_TOKENS), -1]
    in_span = [text.in_span[position] for position in kept] if text.in_span else []
    return Tokens([text.ids[position] for position in kept], in_span)
