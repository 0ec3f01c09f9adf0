"""Posts as unit vectors in up to four channels: words, word pairs, meaning and picture."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from models.camn.config import CamnConfig
from models.camn.history import History, mentions_of
from models.camn.ranker import State
from models.resources import Resources
from models.tensors import prefixed, under
from models.text.encoder import choose_encoder
from models.text.tfidf import Tfidf, sparse_from, sparse_state
from models.text.words import words
from stores.tables import Table

MAX_WORDS = 200_000
MAX_PAIRS = 500_000
REGION_SETS = ("vgg16", "resnet50", "resnet34", "resnet18", "resnet101", "resnet152")  # in order of preference


@dataclass
class Vectors:
    """One row per post. A post that lacks a channel has zeros there."""

    lexical: dict[str, sparse.csr_matrix]
    dense: dict[str, np.ndarray]  # float16

    def __getitem__(self, rows: np.ndarray) -> "Vectors":
        return Vectors(*({name: x[rows] for name, x in group.items()} for group in (self.lexical, self.dense)))

    @property
    def channels(self) -> list[str]:
        return [*self.lexical, *self.dense]

    @property
    def width(self) -> int:
        return sum(x.shape[1] for x in self.dense.values())

    def joined(self) -> np.ndarray:
        """(posts, width): the dense channels side by side. A single one is not copied."""
        parts = list(self.dense.values()) or [np.zeros((self.lexical["words"].shape[0], 0), np.float16)]
        return np.hstack(parts) if len(parts) > 1 else parts[0]


class Vectoriser:
    """Fitted on the training posts alone."""

    def __init__(self, config: CamnConfig, resources: Resources, history: History) -> None:
        self.config = config
        self.resources = resources
        self.history = history
        self.encoder: str | None = None
        self.lexicons: dict[str, Tfidf] = {}
        self.sets: list[str] = []
        self.arrays: dict[str, np.ndarray] = {}  # each dense part's centre, and the whitening of meaning

    def fit(self, table: Table) -> Vectors:
        texts = self.history.texts(table)
        self.encoder = choose_encoder(self.config.encoder, texts)
        terms = _terms(texts)
        self.lexicons = {
            name: Tfidf.fit(terms[name], self.config.min_count, size)
            for name, size in (("words", MAX_WORDS), ("pairs", MAX_PAIRS))
        }
        self.lexicons["words"].idf **= 2  # a rare word, such as a bill's name, says most about whom to mention
        self.sets = self._choose_sets(table) if table.has_images and self.config.pictures else []
        # The encoder is most of the cost of training, and validation gains nothing from the other posts.
        mentioning = [text if users else "" for text, users in zip(texts, mentions_of(table), strict=True)]
        parts = self._dense_parts(table, mentioning)
        for name, values in parts.items():
            present = values.any(axis=1)
            self.arrays[name] = values.sum(axis=0) / np.float32(max(present.sum(), 1))
            if name == "meaning":
                self.arrays["whitening"] = _whitening(values[present] - self.arrays[name])
        return self._assemble(terms, parts)

    def transform(self, table: Table) -> Vectors:
        texts = self.history.texts(table)
        return self._assemble(_terms(texts), self._dense_parts(table, texts))

    def region_matches(self, table: Table, directions: np.ndarray) -> np.ndarray | None:
        """(posts, regions): how far each region leans towards a direction in the picture channel."""
        if not self.sets or not table.has_images:
            return None
        bank, centre = self.resources.images(self.sets[0], table), self.arrays[self.sets[0]]
        if len(bank.shape) == 1:
            return None
        regions = bank.gather(bank.rows).flatten(1, -2).float().cpu().numpy()
        return np.einsum("prc,pc->pr", regions, directions[:, : len(centre)])

    def state(self, vectors: Vectors) -> State:
        tensors = prefixed("vectoriser", self.arrays) | prefixed("posts", vectors.dense)
        for name, lexicon in self.lexicons.items():
            tensors |= prefixed(name, {"idf": lexicon.idf, **sparse_state(vectors.lexical[name])})
        lexicons = {name: lexicon.words for name, lexicon in self.lexicons.items()}
        return {"sets": self.sets, "encoder": self.encoder, **lexicons}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> Vectors:
        self.sets, self.encoder = vocabulary["sets"], vocabulary["encoder"]
        self.arrays = {name: values.numpy() for name, values in under("vectoriser", tensors).items()}
        self.lexicons = {name: Tfidf(vocabulary[name], tensors[f"{name}/idf"].numpy()) for name in ("words", "pairs")}
        dense = {name: values.numpy() for name, values in sorted(under("posts", tensors).items())}
        return Vectors({name: sparse_from(under(name, tensors)) for name in self.lexicons}, dense)

    def _choose_sets(self, table: Table) -> list[str]:
        """A CNN or else the user's own backbone, and SigLIP's embedding if the store has it."""
        if self.config.features:
            return list(self.config.features)
        stored = self.resources.picture_sets
        sets = stored(REGION_SETS, table, or_own=True)[:1] + stored(("siglip", "inception"), table)[:1]
        return sets or [REGION_SETS[0]]  # reading it then names the remedy

    def _dense_parts(self, table: Table, texts: list[str]) -> dict[str, np.ndarray]:
        parts = {}
        if self.encoder:
            parts["meaning"] = self.resources.encoder(self.encoder).encode(texts, self.config.words)
            parts["meaning"][[not text for text in texts]] = 0
        for name in self.sets:
            if table.has_images:
                parts[name] = _unit(self.resources.pooled(name, table))
            else:
                parts[name] = np.zeros((len(table), len(self.arrays[name])), np.float32)
        return parts

    def _assemble(self, terms: dict[str, list[list[str]]], parts: dict[str, np.ndarray]) -> Vectors:
        for name, values in parts.items():
            values[values.any(axis=1)] -= self.arrays[name]
        dense = {}
        if "meaning" in parts:
            dense["meaning"] = _unit(parts["meaning"] @ self.arrays["whitening"]).astype(np.float16)
        if self.sets:  # not whitened: what kind of thing a picture shows lies in the largest components
            dense["picture"] = _unit(np.hstack([_unit(parts[name]) for name in self.sets])).astype(np.float16)
        return Vectors({name: lexicon.transform(terms[name]) for name, lexicon in self.lexicons.items()}, dense)


def _terms(texts: list[str]) -> dict[str, list[list[str]]]:
    posts = [words(text) for text in texts]
    return {"words": posts, "pairs": [[" ".join(pair) for pair in pairwise(post)] for post in posts]}


def _unit(rows: np.ndarray) -> np.ndarray:
    """Scaled in place. A row of zeros stays one."""
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-6)[:, None]
    return rows


def _whitening(centred: np.ndarray) -> np.ndarray:
    """Damps the directions that all posts share, such as tone. The fewer the posts, the less."""
    variances, directions = np.linalg.eigh((centred.T @ centred).astype(np.float64) / max(len(centred), 1))
    floor = 0.5 * variances.sum() / np.clip(len(centred) / 20, 1, len(variances))
    return (directions / np.sqrt(variances.clip(0) + floor + 1e-9)).astype(np.float32)
