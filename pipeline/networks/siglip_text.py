"""Embeds texts with SigLIP's text tower, so that they can be compared with a store's image embeddings."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from tqdm import tqdm

from pipeline.networks import digest
from pipeline.networks.device import choose_device
from pipeline.networks.ops.choice import ops_for
from pipeline.networks.ops.plain import Ops
from pipeline.networks.siglip import Encoder, on_device
from pipeline.networks.weights import Weights
from pipeline.specs import choose
from stores import FeatureStore, hub, manifest
from stores.errors import InputError
from stores.files import StrPath

TOKENS = 64
BATCH = 32
SPACES_FOR_JOINERS = str.maketrans("-_", "  ")
PLAIN = Ops(torch.device("cpu"), torch.float32)  # the quickest to start, which is what counts for one query


class TextTokenizer:
    """SigLIP's tokenizer, from the model's folder."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not a tokenizer ({error}). Delete it and download it again.") from None

    def tokens(self, texts: Sequence[str], cut: bool = False) -> torch.Tensor:
        """(texts, TOKENS) ids. A text that is too long is refused, unless it may be `cut`."""
        # SigLIP was trained on texts padded to full length with end marks, and with no attention mask.
        tokens = np.full((len(texts), TOKENS), self._tokenizer.token_to_id("</s>"))
        for row, text in enumerate(texts):
            # The tokenizer deletes punctuation, which would make one word of "black-and-white".
            ids = self._tokenizer.encode(text.translate(SPACES_FOR_JOINERS)).ids
            if len(ids) > TOKENS:
                if not cut:
                    raise InputError(
                        f"{text[:60]!r}... is too long: SigLIP reads {TOKENS} tokens, about 40 words. Shorten it."
                    )
                ids = ids[: TOKENS - 1]  # the last token stays an end mark
            tokens[row, : len(ids)] = ids
        return torch.from_numpy(tokens)

    def log_probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """How common each text is, by the tokenizer's unigram model."""
        pieces = json.loads(self._tokenizer.to_str())["model"]["vocab"]
        piece_scores = np.array([score for _, score in pieces], np.float32)
        encoded = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return np.array([piece_scores[text.ids].sum() for text in encoded])


class TextTower:
    """SigLIP's tokenizer and text network. The network is built for each call of `embed`."""

    def __init__(self, weights: StrPath | None = None) -> None:
        self._folder = hub.fetch(hub.SIGLIP, weights)
        self.tokenizer = TextTokenizer(self._folder)

    @classmethod
    def for_store(cls, store: FeatureStore, weights: StrPath | None = None) -> "TextTower":
        """A tower whose texts can be compared with the store's images."""
        # Both towers are in one file, and the store knows only the hash of the vision tower.
        (spec,) = choose([manifest.EMBEDDING], None, store.recipes).values()
        digest.weights_hash(spec, spec.weights_file(weights))
        return cls(weights)

    def embed(self, texts: Sequence[str], ops: Ops | None = None) -> np.ndarray:
        """Unit-length float32 embeddings, one row per text."""
        tokens = self.tokenizer.tokens(texts)
        if ops is None and len(texts) <= BATCH:
            ops = PLAIN
        elif ops is None:
            device, _ = choose_device(None)
            ops = ops_for(device)
        network = text_network(Weights(self._folder / hub.WEIGHTS), ops)
        batches = tqdm(tokens.split(BATCH), "Encoding labels", unit=" batches", delay=2, disable=None)
        return np.concatenate([network(batch).cpu().numpy() for batch in batches])


def text_network(weights: Weights, ops: Ops) -> Callable[[torch.Tensor], torch.Tensor]:
    """Token ids (N, T) to unit-length embeddings (N, D)."""
    table = weights["text_model.embeddings.token_embedding.weight"]
    encoder = Encoder(weights, ops, "text_model", "final_layer_norm")
    head = on_device(weights, ops, "text_model.head")

    @torch.inference_mode()
    def network(tokens: torch.Tensor) -> torch.Tensor:
        last_token = encoder(ops.put(table[tokens]))[:, -1]
        return F.normalize(F.linear(last_token, *head).float(), dim=-1)

    return network
