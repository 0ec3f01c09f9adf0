"""What the default reads from a question. None of it depends on the labels."""

from dataclasses import asdict, dataclass, fields, replace
from sys import intern
from typing import Any

import numpy as np
import xxhash
from scipy import sparse

from models.cqa.activity import NOW, asked_at
from models.cqa.config import CqaConfig
from models.cqa.default.constants import FORMAT_1, Constants
from models.cqa.labels import EXPERTS, authors, labels_of
from models.cqa.text import question_texts, split
from models.pictures.choice import choose_sets
from models.resources import Resources
from models.text.encoder import choose_encoder
from models.text.tfidf import Tfidf
from stores.tables import Table

BLOCKS = ("words", "stems", "title")  # of TF-IDF
MAX_WORDS = 30_000  # in each block

MIN_PICTURES = 10
NOBODY = 0


@dataclass
class Features:
    """One row for each question. A kind of feature that is not in use has no columns."""

    words: sparse.csr_matrix  # TF-IDF of words, stems and the title's stems
    meaning: np.ndarray  # sentence embeddings of the whole question and of its title
    picture: np.ndarray  # pooled features
    pictured: np.ndarray
    asker: np.ndarray  # a user's number
    time: np.ndarray
    answerers: np.ndarray  # a list of users' numbers; only the training questions' are ever read

    def take(self, rows: np.ndarray) -> "Features":
        return Features(*(getattr(self, field.name)[rows] for field in fields(self)))

    def joined(self, other: "Features") -> "Features":
        arrays = (np.concatenate([getattr(self, field.name), getattr(other, field.name)]) for field in fields(self)[1:])
        return Features(sparse.vstack([self.words, other.words], format="csr"), *arrays)

    def with_type(self, kind: type) -> "Features":
        """With the embeddings and pictures in this floating-point type."""
        return replace(self, meaning=self.meaning.astype(kind), picture=self.picture.astype(kind))


@dataclass
class FeatureReader:
    """Turns a table into Features, with the vocabulary and picture sets that it was fitted to."""

    config: CqaConfig
    constants: Constants
    resources: Resources
    blocks: dict[str, Tfidf]
    encoder: str | None
    picture_sets: dict[str, int]  # and their channels

    @classmethod
    def fit(cls, table: Table, config: CqaConfig, resources: Resources) -> tuple["FeatureReader", Features]:
        """A reader fitted to this table, and the table's own features."""
        titles, wholes = question_texts(table)
        constants = Constants()
        texts = _blocks(titles, wholes, constants.stem)
        blocks = {name: Tfidf.fit(block, 2, MAX_WORDS) for name, block in texts.items()}
        sets: list[str] = []
        if config.pictures and sum(map(bool, table.image_hashes)) >= MIN_PICTURES:
            sets = list(config.features) or choose_sets(resources.pictures, table)
        channels = {name: resources.pictures.width(name) for name in sets}
        reader = cls(config, constants, resources, blocks, choose_encoder(config.encoder, wholes), channels)
        return reader, reader._read(table, titles, wholes, texts)

    def read(self, table: Table) -> Features:
        titles, wholes = question_texts(table)
        return self._read(table, titles, wholes, _blocks(titles, wholes, self.constants.stem))

    def _read(self, table: Table, titles: list[str], wholes: list[str], texts: dict[str, list[list[str]]]) -> Features:
        constants = self.constants
        weights = zip(BLOCKS, constants.block_weights, strict=True)
        words = [weight * self.blocks[name].transform(texts[name]) for name, weight in weights]
        pictured = np.array([bool(value and self.picture_sets) for value in table.image_hashes])
        picture = [np.zeros((len(table), 0), dtype=np.float32)]
        for name, channels in self.picture_sets.items():
            pooled = self.resources.pictures.pooled(name, table) if pictured.any() else np.zeros((len(table), channels))
            picture.append(pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12))

        askers, times = np.full(len(table), NOBODY), np.full(len(table), NOW)
        answerers = np.fromiter(([*map(number_of, users)] for users in labels_of(EXPERTS, table)), object)
        if self.config.history:
            askers = np.array([number_of(author) if author else NOBODY for author in authors(table)])
            times = asked_at(table)
        return Features(
            sparse.hstack(words, format="csr", dtype=np.float32),
            np.hstack([constants.whole_weight * self.embed(wholes), constants.title_weight * self.embed(titles)]),
            np.hstack(picture, dtype=np.float32),
            pictured,
            askers,
            times,
            answerers,
        )

    def embed(self, texts: list[str]) -> np.ndarray:
        if self.encoder is None:
            return np.zeros((len(texts), 0), dtype=np.float32)
        return self.resources.encoders.open(self.encoder).encode(texts, self.config.max_tokens)

    def columns(self, block: str, words: list[str]) -> np.ndarray:
        """Where each word is in `Features.words` within one block, or -1."""
        start = sum(len(self.blocks[name].words) for name in BLOCKS[: BLOCKS.index(block)])
        numbers = self.blocks[block].numbers
        terms = words if block == "words" else _stems(words, self.constants.stem)
        return np.array([numbers.get(term, -1 - start) + start for term in terms], int)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        words = {name: block.words for name, block in self.blocks.items()}
        state: dict[str, Any] = {
            "tfidf": words,
            "encoder": self.encoder,
            "picture_sets": list(self.picture_sets.items()),
        }
        state["constants"] = asdict(self.constants)
        return state, {name: block.idf for name, block in self.blocks.items()}

    @classmethod
    def restore(
        cls, state: dict[str, Any], idf: dict[str, np.ndarray], config: CqaConfig, resources: Resources
    ) -> "FeatureReader":
        blocks = {name: Tfidf(words, idf[name]) for name, words in state["tfidf"].items()}
        constants = Constants(**FORMAT_1 | state.get("constants", {}))
        return cls(config, constants, resources, blocks, state["encoder"], dict(state["picture_sets"]))


def _blocks(titles: list[str], wholes: list[str], stem: int) -> dict[str, list[list[str]]]:
    words = [[*map(intern, split(text))] for text in wholes]  # one copy of each word, however large the table
    stems = [_stems(text, stem) for text in words]
    return {"words": words, "stems": stems, "title": [_stems(split(title), stem) for title in titles]}


def _stems(words: list[str], letters: int) -> list[str]:
    return [intern(word[:letters]) for word in words]


def number_of(name: str) -> int:
    """A user's name or a question's id as a number that is never NOBODY."""
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1 | 1
