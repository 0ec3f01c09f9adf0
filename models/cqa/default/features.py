"""The features that the default reads from a question. None of them depends on the labels."""

from dataclasses import asdict, dataclass, fields, replace
from sys import intern
from typing import Any

import numpy as np
import xxhash
from scipy import sparse

from models.cqa.answer_rate import NOW, asked_at
from models.cqa.config import CqaConfig
from models.cqa.default.constants import FORMAT_1, Constants
from models.cqa.labels import EXPERTS, authors, labels_of
from models.cqa.text import QuestionTexts, question_texts, split
from models.pictures.choice import MIN_PICTURES, choose_sets
from models.resources import Resources
from models.text.encoder import choose_encoder
from models.text.tfidf import Tfidf
from stores import hub, manifest
from stores.tables import Table

WORDS, STEMS, TITLE_STEMS = BLOCKS = ("words", "stems", "title")  # the TF-IDF blocks, in the order of their columns
MAX_TERMS = 30_000  # in each block
MIN_TERM_QUESTIONS = 2
NOBODY = 0  # the asker of a question that has no author
UNKNOWN_COLUMN = -1

Terms = dict[str, list[list[str]]]  # by TF-IDF block, the terms of each question


@dataclass
class Features:
    """The features of some questions, one row each. A kind of feature that is not in use has no columns."""

    tfidf: sparse.csr_matrix  # the blocks side by side
    text_embedding: np.ndarray  # the sentence embeddings of the whole question and of its title, side by side
    picture_embedding: np.ndarray  # the pooled feature sets side by side, or zeros
    has_picture: np.ndarray
    asker: np.ndarray  # `id_number` of the author, or NOBODY
    time: np.ndarray
    answerers: np.ndarray  # a list of `id_number`s for each row; only those of training questions are ever read

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: np.ndarray) -> "Features":
        return Features(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def followed_by(self, other: "Features") -> "Features":
        dense_fields = [field.name for field in fields(self) if field.name != "tfidf"]
        dense = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in dense_fields}
        return Features(tfidf=sparse.vstack([self.tfidf, other.tfidf], format="csr"), **dense)

    def astype(self, dtype: type) -> "Features":
        """The same features with both embeddings in this floating-point type."""
        return replace(
            self,
            text_embedding=self.text_embedding.astype(dtype),
            picture_embedding=self.picture_embedding.astype(dtype),
        )


@dataclass
class FeatureReader:
    """Turns a table into Features, with the vocabulary, encoder and picture sets that training chose."""

    config: CqaConfig
    constants: Constants
    resources: Resources
    blocks: dict[str, Tfidf]
    encoder: str | None
    picture_sets: dict[str, int]  # the channels of each feature set

    @classmethod
    def fit(cls, table: Table, config: CqaConfig, resources: Resources) -> tuple["FeatureReader", Features]:
        """A reader fitted to this table, and the table's own features."""
        constants = Constants()
        texts = question_texts(table)
        terms = _terms(texts, constants.stem)
        blocks = {name: Tfidf.fit(terms[name], MIN_TERM_QUESTIONS, MAX_TERMS) for name in BLOCKS}
        picture_sets = {name: resources.pictures.width(name) for name in _choose_picture_sets(table, config, resources)}
        encoder = choose_encoder(config.encoder, texts.wholes)
        reader = cls(config, constants, resources, blocks, encoder, picture_sets)
        return reader, reader._features(table, texts, terms)

    def read(self, table: Table) -> Features:
        texts = question_texts(table)
        return self._features(table, texts, _terms(texts, self.constants.stem))

    def embed(self, texts: list[str]) -> np.ndarray:
        """Sentence embeddings, which have no columns in a run without an encoder."""
        if self.encoder is None:
            return np.zeros((len(texts), 0), dtype=np.float32)
        return self.resources.encoders.open(self.encoder).encode(texts, self.config.max_tokens)

    @property
    def tfidf_width(self) -> int:
        return sum(len(block.words) for block in self.blocks.values())

    def tfidf_columns(self, block: str, words: list[str]) -> np.ndarray:
        """The column of `Features.tfidf` that each word has in one block, or UNKNOWN_COLUMN."""
        earlier_blocks = BLOCKS[: BLOCKS.index(block)]
        start = sum(len(self.blocks[name].words) for name in earlier_blocks)
        numbers = self.blocks[block].numbers
        terms = words if block == WORDS else _stems(words, self.constants.stem)
        return np.array([start + numbers[term] if term in numbers else UNKNOWN_COLUMN for term in terms], int)

    @property
    def picture_columns(self) -> dict[str, slice]:
        """The columns of `Features.picture_embedding` that each feature set fills."""
        columns = {}
        start = 0
        for name, channels in self.picture_sets.items():
            columns[name] = slice(start, start + channels)
            start += channels
        return columns

    @property
    def siglip_columns(self) -> slice | None:
        """The picture columns that texts can be compared with. None without SigLIP's features, or with no encoder."""
        if manifest.EMBEDDING not in self.picture_sets or not self.encoder:
            return None
        is_siglip = self.resources.pictures.recipes[manifest.EMBEDDING]["weights"] == hub.SIGLIP
        return self.picture_columns[manifest.EMBEDDING] if is_siglip else None

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What a run saves of the reader: its entries in vocabulary.json, and each block's IDF."""
        state = {
            "tfidf": {name: block.words for name, block in self.blocks.items()},
            "encoder": self.encoder,
            "picture_sets": list(self.picture_sets.items()),
            "constants": asdict(self.constants),
        }
        return state, {name: block.idf for name, block in self.blocks.items()}

    @classmethod
    def restore(
        cls, state: dict[str, Any], idf: dict[str, np.ndarray], config: CqaConfig, resources: Resources
    ) -> "FeatureReader":
        blocks = {name: Tfidf(words, idf[name]) for name, words in state["tfidf"].items()}
        constants = Constants(**FORMAT_1 | state.get("constants", {}))
        return cls(config, constants, resources, blocks, state["encoder"], dict(state["picture_sets"]))

    def _features(self, table: Table, texts: QuestionTexts, terms: Terms) -> Features:
        has_picture = np.array([bool(picture and self.picture_sets) for picture in table.image_hashes])
        if self.config.history:
            askers = np.array([id_number(author) if author else NOBODY for author in authors(table)])
            times = asked_at(table)
        else:
            askers = np.full(len(table), NOBODY)
            times = np.full(len(table), NOW)
        answerers = (list(map(id_number, users)) for users in labels_of(EXPERTS, table))
        return Features(
            tfidf=self._tfidf(terms),
            picture_embedding=self._picture_embedding(table, has_picture),
            text_embedding=self._text_embedding(texts),
            has_picture=has_picture,
            asker=askers,
            time=times,
            answerers=np.fromiter(answerers, object),
        )

    def _tfidf(self, terms: Terms) -> sparse.csr_matrix:
        weights = zip(BLOCKS, self.constants.block_weights, strict=True)
        blocks = [weight * self.blocks[name].transform(terms[name]) for name, weight in weights]
        return sparse.hstack(blocks, format="csr", dtype=np.float32)

    def _text_embedding(self, texts: QuestionTexts) -> np.ndarray:
        wholes = self.constants.whole_weight * self.embed(texts.wholes)
        titles = self.constants.title_weight * self.embed(texts.titles)
        return np.hstack([wholes, titles])

    def _picture_embedding(self, table: Table, has_picture: np.ndarray) -> np.ndarray:
        """Each feature set is scaled to unit length. The store is not opened for a table without pictures."""
        embedding = np.zeros((len(table), sum(self.picture_sets.values())), dtype=np.float32)
        if has_picture.any():
            for name, columns in self.picture_columns.items():
                pooled = self.resources.pictures.pooled(name, table)
                lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
                embedding[:, columns] = pooled / np.maximum(lengths, 1e-12)
        return embedding


def id_number(name: str) -> int:
    """A user's name or a question's id as a positive 63-bit hash, which is never NOBODY."""
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1 | 1


def _choose_picture_sets(table: Table, config: CqaConfig, resources: Resources) -> list[str]:
    if not config.pictures or sum(map(bool, table.image_hashes)) < MIN_PICTURES:
        return []
    if config.features:
        return list(config.features)
    # Neighbours are found by the first set, and SigLIP finds better ones than a backbone does.
    return sorted(choose_sets(resources.pictures, table), key=lambda name: name != manifest.EMBEDDING)


def _terms(texts: QuestionTexts, stem_letters: int) -> Terms:
    # Interning keeps one copy of each word, however large the table is.
    words = [list(map(intern, split(text))) for text in texts.wholes]
    return {
        WORDS: words,
        STEMS: [_stems(question, stem_letters) for question in words],
        TITLE_STEMS: [_stems(split(title), stem_letters) for title in texts.titles],
    }


def _stems(words: list[str], letters: int) -> list[str]:
    return [intern(word[:letters]) for word in words]
