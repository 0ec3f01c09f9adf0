"""From a table to its posts' vectors."""

from collections import Counter
from itertools import chain, pairwise
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from models.camn.config import CamnConfig
from models.camn.default.vectors import Dense, Vectors
from models.camn.history import Change, History, mentions_of
from models.camn.ranker import State
from models.pictures.choice import choose_sets
from models.resources import Resources
from models.tensors import prefixed, under
from models.text.encoder import choose_encoder
from models.text.tfidf import Tfidf, inverse_frequency, sparse_from, sparse_state, unit_rows
from models.text.words import words
from stores.tables import Table

MAX_TERMS = {"words": 200_000, "pairs": 500_000}
IDF_POWERS = {"words": 2, "pairs": 1}  # a rare word, such as a bill's name, says most about whom to mention


Terms = dict[str, list[list[str]]]  # by lexical channel and post
Parts = dict[str, tuple[np.ndarray, np.ndarray]]  # by encoder or feature set: the posts that it read, and their values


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
        self.rare: dict[str, dict[str, int]] = {}  # the terms of updates that are not yet in `min_count` posts

    def fit(self, table: Table) -> Vectors:
        texts = self.history.texts(table)
        self.encoder = choose_encoder(self.config.encoder, texts)
        terms = _terms(texts)
        for name, size in MAX_TERMS.items():
            self.lexicons[name] = Tfidf.fit(terms[name], self.config.min_count, size)
            self.lexicons[name].idf **= IDF_POWERS[name]
        self.sets = self._choose_sets(table) if table.has_images and self.config.pictures else []
        parts = self._dense_parts(table, _mentioning(table, texts))
        for name, (_, values) in parts.items():
            present = values.any(axis=1)
            self.arrays[name] = values.sum(axis=0) / np.float32(max(present.sum(), 1))
            if name == "meaning":
                self.arrays["whitening"] = _whitening(values[present] - self.arrays[name])
        return self._assemble(terms, parts)

    def transform(self, table: Table) -> Vectors:
        texts = self.history.texts(table)
        return self._assemble(_terms(texts), self._dense_parts(table, texts))

    def update(self, posts: Vectors, table: Table, change: Change) -> Vectors:
        """The vectors of the changed history. New terms join the lexicons, and all are weighted as a fit would."""
        self.history = change.history
        texts = self.history.texts(table)
        terms = _terms(texts)
        for name in self.lexicons:
            self._add_terms(name, [terms[name][row] for row in np.flatnonzero(change.is_new)])
        added = self._assemble(terms, self._dense_parts(table, _mentioning(table, texts)))
        lexical = {}
        for name, lexicon in self.lexicons.items():
            old = posts.lexical[name]
            widened = sparse.csr_matrix((old.data, old.indices, old.indptr), (old.shape[0], len(lexicon.words)))
            matrix = sparse.vstack([widened, added.lexical[name]], format="csr")[change.sources]
            counts = np.bincount(matrix.indices, minlength=len(lexicon.words)).clip(self.config.min_count)
            idf = (inverse_frequency(counts, len(self.history)) ** IDF_POWERS[name]).astype(np.float32)
            matrix.data *= (idf / lexicon.idf)[matrix.indices]
            lexical[name], lexicon.idf = unit_rows(matrix), idf
        dense = {name: (x + added.dense[name])[change.sources] for name, x in posts.dense.items()}
        no_picture = np.array([not picture for picture in self.history.pictures])
        return Vectors(lexical, {name: x.without(no_picture & (name == "picture")) for name, x in dense.items()})

    def region_matches(self, table: Table, directions: np.ndarray) -> np.ndarray | None:
        """(posts, regions): how far each region leans towards a direction in the picture channel."""
        if not self.sets or not table.has_images:
            return None
        bank, centre = self.resources.pictures.bank(self.sets[0], table), self.arrays[self.sets[0]]
        if len(bank.shape) == 1:
            return None
        regions = bank.gather(bank.rows).flatten(1, -2).float().cpu().numpy()
        return np.einsum("prc,pc->pr", regions, directions[:, : len(centre)])

    def state(self, vectors: Vectors) -> State:
        tensors = prefixed("vectoriser", self.arrays)
        for name, channel in vectors.dense.items():
            tensors |= {f"posts/{name}": channel.values, f"post rows/{name}": channel.rows}
        for name, lexicon in self.lexicons.items():
            tensors |= prefixed(name, {"idf": lexicon.idf, **sparse_state(vectors.lexical[name])})
        lexicons = {name: lexicon.words for name, lexicon in self.lexicons.items()}
        return {"sets": self.sets, "encoder": self.encoder, "rare": self.rare, **lexicons}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> Vectors:
        self.sets, self.encoder = vocabulary["sets"], vocabulary["encoder"]
        self.arrays = {name: values.numpy() for name, values in under("vectoriser", tensors).items()}
        self.lexicons = {name: Tfidf(vocabulary[name], tensors[f"{name}/idf"].numpy()) for name in ("words", "pairs")}
        self.rare = vocabulary.get("rare", {})
        dense = {}
        for name, values in sorted(under("posts", tensors).items()):
            if (rows := tensors.get(f"post rows/{name}")) is None:  # format 1 has a row for every post
                dense[name] = Dense.of(values.numpy(), np.arange(len(values)), len(values))
            else:
                dense[name] = Dense(values.numpy(), rows.numpy())
        return Vectors({name: sparse_from(under(name, tensors)) for name in self.lexicons}, dense)

    def _choose_sets(self, table: Table) -> list[str]:
        return list(self.config.features) or choose_sets(self.resources.pictures, table, favourite="vgg16")

    def _add_terms(self, name: str, posts: list[list[str]]) -> None:
        lexicon, counts = self.lexicons[name], Counter(self.rare.get(name))
        counts.update(term for term in chain.from_iterable(map(dict.fromkeys, posts)) if term not in lexicon.numbers)
        lexicon.add([term for term, count in counts.items() if count >= self.config.min_count])
        self.rare[name] = {term: count for term, count in counts.items() if count < self.config.min_count}

    def _dense_parts(self, table: Table, texts: list[str]) -> Parts:
        parts = {}
        if self.encoder:
            written = np.flatnonzero([bool(text) for text in texts])
            encoder = self.resources.encoders.open(self.encoder)
            parts["meaning"] = written, encoder.encode([texts[row] for row in written], self.config.words)
        pictured = np.flatnonzero([bool(picture) for picture in table.image_hashes])
        for name in self.sets:
            if len(pictured):
                parts[name] = pictured, _unit(self.resources.pictures.pooled(name, table.take(pictured)))
            else:
                parts[name] = pictured, np.zeros((0, len(self.arrays[name])), np.float32)
        return parts

    def _assemble(self, terms: Terms, parts: Parts) -> Vectors:
        for name, (_, values) in parts.items():
            values[values.any(axis=1)] -= self.arrays[name]
        dense, count = {}, len(terms["words"])
        if "meaning" in parts:
            posts, values = parts["meaning"]
            dense["meaning"] = Dense.of(_unit(values @ self.arrays["whitening"]), posts, count)
        if self.sets:  # not whitened: what kind of thing a picture shows lies in the largest components
            values = _unit(np.hstack([_unit(parts[name][1]) for name in self.sets]))
            dense["picture"] = Dense.of(values, parts[self.sets[0]][0], count)
        return Vectors({name: lexicon.transform(terms[name]) for name, lexicon in self.lexicons.items()}, dense)


def _mentioning(table: Table, texts: list[str]) -> list[str]:
    """The texts to embed. The encoder is most of the cost of training, and validation gains nothing from the others."""
    return [text if users else "" for text, users in zip(texts, mentions_of(table), strict=True)]


def _terms(texts: list[str]) -> Terms:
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
