"""Turns a table's posts into vectors."""

from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from models.camn.config import LINEAR_VARIANTS, CamnConfig
from models.camn.default.terms import LEXICAL_CHANNELS, Terms, terms_of
from models.camn.default.vectors import (
    CAPITALS,
    NO_VECTOR,
    PICTURE,
    TEXT_EMBEDDING,
    DenseChannel,
    PostVectors,
    normalise,
)
from models.camn.history import History, mentions_of
from models.camn.merge import Merge
from models.camn.scorer import State
from models.pictures.choice import MIN_PICTURES, choose_sets
from models.resources import Resources
from models.tensors import prefixed, under
from models.text.encoder import choose_encoder
from models.text.tfidf import Tfidf, inverse_frequency, sparse_from, sparse_state, unit_rows
from stores.tables import Table

WHITENING = "whitening"
POSTS_PER_DIRECTION = 20  # that it takes to estimate the variance of one direction of the text embeddings


class Embeddings(NamedTuple):
    """The output of the text encoder or of one feature set, for the posts that have a text or a picture."""

    posts: np.ndarray
    values: np.ndarray


class Vectoriser:
    """Holds what is learned from the training posts to make vectors: lexicons, centres and a whitening matrix."""

    def __init__(self, config: CamnConfig, resources: Resources) -> None:
        self.config = config
        self.resources = resources
        self.encoder: str | None = None
        self.feature_sets: list[str] = []
        self.lexicons: dict[str, Tfidf] = {}  # by lexical channel
        self.rare_terms: dict[str, dict[str, int]] = {}  # likewise: terms from updates, in under `min_count` posts
        self.arrays: dict[str, np.ndarray] = {}  # the mean of TEXT_EMBEDDING and of each feature set, and WHITENING

    def fit(self, table: Table, history: History) -> PostVectors:
        """Learn from the history's own table, and give its vectors."""
        texts = history.texts(table)
        channels = dict(LEXICAL_CHANNELS)
        if self.config.variant in LINEAR_VARIANTS:
            del channels[CAPITALS]
        terms = terms_of(texts, channels)
        for name, channel in channels.items():
            self.lexicons[name] = Tfidf.fit(terms[name], self.config.min_count, channel.max_terms)
            self.lexicons[name].idf **= channel.idf_power

        self.encoder = choose_encoder(self.config.encoder, texts)
        if table.has_images and self.config.pictures:
            chosen = self.config.features or choose_sets(self.resources.pictures, table, favourite="vgg16")
            self.feature_sets = list(chosen)
        embeddings = self._embed(table, _only_labelled(table, texts))
        for name, (_, values) in embeddings.items():
            is_vector = values.any(axis=1)
            self.arrays[name] = values.sum(axis=0) / np.float32(max(is_vector.sum(), 1))
            if name == TEXT_EMBEDDING:
                self.arrays[WHITENING] = _whitening(values[is_vector] - self.arrays[name])
            elif is_vector.sum() < MIN_PICTURES:  # the mean stays in the run after a picture is removed
                self.arrays[name][:] = 0
        return self._vectors(terms, embeddings, len(table))

    def transform(self, table: Table, history: History) -> PostVectors:
        texts = history.texts(table)
        return self._vectors(terms_of(texts, self.lexicons), self._embed(table, texts), len(table))

    def update(self, old: PostVectors, table: Table, merge: Merge) -> PostVectors:
        """The vectors of the merged history. New terms join the lexicons, and all are weighted as a fit would."""
        texts = merge.history.texts(table)
        terms = terms_of(texts, self.lexicons)
        for name in self.lexicons:
            self._add_terms(name, [terms[name][row] for row in np.flatnonzero(merge.is_new)])
        added = self._vectors(terms, self._embed(table, _only_labelled(table, texts)), len(table))

        lexical = {}
        for name, matrix in old.lexical.items():
            combined = sparse.vstack([_widened(matrix, added.lexical[name].shape[1]), added.lexical[name]], "csr")
            lexical[name] = self._reweigh(name, combined[merge.sources])
        dense = {name: channel.followed_by(added.dense[name])[merge.sources] for name, channel in old.dense.items()}
        if PICTURE in dense:
            has_no_picture = [not picture for picture in merge.history.pictures]  # true once a picture is removed
            dense[PICTURE].rows[has_no_picture] = NO_VECTOR
        return PostVectors(lexical, {name: channel.compacted() for name, channel in dense.items()})

    def region_matches(self, table: Table, directions: np.ndarray) -> np.ndarray | None:
        """(posts, regions): each region's dot product with its post's direction in the picture channel."""
        if not table.has_images:
            return None
        regions = self.resources.pictures.regions(self.feature_sets[0], table)
        if regions is None:
            return None
        return np.einsum("prc,pc->pr", regions, directions[:, : regions.shape[-1]])

    def state(self, posts: PostVectors) -> State:
        """The state of the vectoriser and of the history's vectors."""
        vocabulary = {"sets": self.feature_sets, "encoder": self.encoder, "rare": self.rare_terms}
        tensors = prefixed("vectoriser", self.arrays)
        for name, channel in posts.dense.items():
            tensors |= {f"posts/{name}": channel.values, f"post rows/{name}": channel.rows}
        for name, lexicon in self.lexicons.items():
            vocabulary[name] = lexicon.words
            tensors |= prefixed(name, {"idf": lexicon.idf, **sparse_state(posts.lexical[name])})
        return vocabulary, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> PostVectors:
        """Take back what `state` gave, and give the history's vectors."""
        self.feature_sets = vocabulary["sets"]
        self.encoder = vocabulary["encoder"]
        self.rare_terms = vocabulary.get("rare", {})
        self.arrays = {name: values.numpy() for name, values in under("vectoriser", tensors).items()}
        saved_channels = [name for name in LEXICAL_CHANNELS if name in vocabulary]
        self.lexicons = {name: Tfidf(vocabulary[name], tensors[f"{name}/idf"].numpy()) for name in saved_channels}
        lexical = {name: sparse_from(under(name, tensors)) for name in self.lexicons}
        dense = {}
        for name, values in sorted(under("posts", tensors).items()):
            if f"post rows/{name}" in tensors:
                dense[name] = DenseChannel(values.numpy(), tensors[f"post rows/{name}"].numpy())
            else:  # format 1 has a row for every post
                dense[name] = DenseChannel.of(values.numpy(), np.arange(len(values)), len(values))
        return PostVectors(lexical, dense)

    def _add_terms(self, name: str, posts: list[list[str]]) -> None:
        """Count these posts' unknown terms, and add to the lexicon those that have reached `min_count` posts."""
        lexicon = self.lexicons[name]
        counts = Counter(self.rare_terms.get(name))
        once_per_post = chain.from_iterable(map(dict.fromkeys, posts))
        counts.update(term for term in once_per_post if term not in lexicon.numbers)
        lexicon.add([term for term, count in counts.items() if count >= self.config.min_count])
        self.rare_terms[name] = {term: count for term, count in counts.items() if count < self.config.min_count}

    def _reweigh(self, name: str, matrix: sparse.csr_matrix) -> sparse.csr_matrix:
        """Give the lexicon and these posts the inverse frequencies that the terms have in these posts."""
        lexicon = self.lexicons[name]
        post_counts = np.bincount(matrix.indices, minlength=len(lexicon.words)).clip(self.config.min_count)
        idf = inverse_frequency(post_counts, matrix.shape[0]) ** LEXICAL_CHANNELS[name].idf_power
        idf = idf.astype(np.float32)
        matrix.data *= (idf / lexicon.idf)[matrix.indices]
        lexicon.idf = idf
        return unit_rows(matrix)

    def _embed(self, table: Table, texts: list[str]) -> dict[str, Embeddings]:
        """The unit vectors of TEXT_EMBEDDING and of each feature set, not yet centred."""
        embeddings = {}
        if self.encoder:
            with_text = np.flatnonzero([bool(text) for text in texts])
            encoder = self.resources.encoders.open(self.encoder)
            values = encoder.encode([texts[row] for row in with_text], self.config.words)
            embeddings[TEXT_EMBEDDING] = Embeddings(with_text, values)
        with_picture = np.flatnonzero([bool(picture) for picture in table.image_hashes])
        for name in self.feature_sets:
            if len(with_picture):
                values = normalise(self.resources.pictures.pooled(name, table.take(with_picture)))
            else:
                values = np.zeros((0, len(self.arrays[name])), np.float32)
            embeddings[name] = Embeddings(with_picture, values)
        return embeddings

    def _vectors(self, terms: Terms, embeddings: dict[str, Embeddings], post_count: int) -> PostVectors:
        """It centres the embeddings in place."""
        for name, (_, values) in embeddings.items():
            values[values.any(axis=1)] -= self.arrays[name]
        dense = {}
        if self.encoder:
            posts, values = embeddings[TEXT_EMBEDDING]
            dense[TEXT_EMBEDDING] = DenseChannel.of(normalise(values @ self.arrays[WHITENING]), posts, post_count)
        if self.feature_sets:  # not whitened: what kind of thing a picture shows lies in the largest components
            posts = embeddings[self.feature_sets[0]].posts
            values = np.hstack([normalise(embeddings[name].values) for name in self.feature_sets])
            dense[PICTURE] = DenseChannel.of(normalise(values), posts, post_count)
        lexical = {name: lexicon.transform(terms[name]) for name, lexicon in self.lexicons.items()}
        return PostVectors(lexical, dense)


def _only_labelled(table: Table, texts: list[str]) -> list[str]:
    """The texts, with an empty one for each post that mentions no one.

    The encoder is most of the cost of training, and embedding those posts too gained nothing on validation.
    """
    return [text if users else "" for text, users in zip(texts, mentions_of(table), strict=True)]


def _widened(matrix: sparse.csr_matrix, width: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))


def _whitening(centred: np.ndarray) -> np.ndarray:
    """A matrix that damps the directions in which all posts vary, such as tone. With few posts it damps less."""
    covariance = (centred.T @ centred).astype(np.float64) / max(len(centred), 1)
    variances, directions = np.linalg.eigh(covariance)
    estimated_directions = np.clip(len(centred) / POSTS_PER_DIRECTION, 1, len(variances))
    added_variance = 0.5 * variances.sum() / estimated_directions
    return (directions / np.sqrt(variances.clip(0) + added_variance + 1e-9)).astype(np.float32)
