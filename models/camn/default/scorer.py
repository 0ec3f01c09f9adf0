"""The scorer of the default variant, `relevance`. PMPR and CAR use it too, with less evidence and a linear network."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from models.camn.arrays import NO_POST, row_sums
from models.camn.config import LINEAR_VARIANTS
from models.camn.default.constants import FORMAT_1, Constants
from models.camn.default.evidence import EvidenceBuilder
from models.camn.default.lists import CandidateLists
from models.camn.default.losses import LOSSES
from models.camn.default.names import name_shares
from models.camn.default.network import LinearNetwork, RelevanceNetwork
from models.camn.default.vectoriser import Vectoriser
from models.camn.default.vectors import PICTURE, WORDS, PostVectors
from models.camn.history import View
from models.camn.merge import Merge
from models.camn.queries import Queries
from models.camn.scorer import Attention, Scorer, State
from models.devices import inference
from models.tensors import MASKED, prefixed, under
from models.text.encoder import ENGLISH
from models.text.words import is_english
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.tables import Table

SAMPLING = 5  # past a list's leading candidates, one false user in so many is trained on, and counts for them all
PAIRS_TO_STANDARDISE = 50_000  # at most
AUTHORS_AT_FULL_DECAY = 20  # with more, the weight decay shrinks
POSTS_TO_JUDGE_LANGUAGE = 100  # at least, in an update


class DefaultScorer(Scorer):
    """Scores candidates from their evidence. Its network has no weights for any one user, so it suits any history."""

    can_update = True
    network: LinearNetwork

    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        self.constants = Constants(extended=False, parts=10) if self._is_linear else Constants()
        self.by_time = self._uses_times(table)
        self.vectoriser = Vectoriser(self.config, self.resources)
        self.posts = self.vectoriser.fit(table, self.history)

        lists = self._training_lists(table)
        self._build_network(len(lists.evidence.names))
        if len(lists):
            step = 1 + len(lists.truth) // PAIRS_TO_STANDARDISE
            self.network.standardise_like(torch.from_numpy(lists.evidence.features[::step]).float())
        validate = None
        if validation:
            validate = partial(self._validation_score, self._labelled_lists(validation, self._vectors(validation)))
        batch_size = self.batch_size(len(lists))
        trainer = replace(trainer, config=replace(trainer.config, weight_decay=self._weight_decay()))
        trainer.fit(
            "camn",
            self.network,
            lambda rng: self._batches(lists, shuffled(len(lists), batch_size, rng)),
            self._loss,
            validate,
            steps=math.ceil(len(lists) / batch_size),
        )

    def score(self, queries: Queries) -> np.ndarray:
        lists = self._whole_lists(queries, self._vectors(queries))
        with inference(self.resources.device, self.config.precision):
            logits = [self.network(batch) for batch in self._batches_on_device(lists)]
        return torch.cat(logits).cpu().numpy()

    def update(self, table: Table, merge: Merge) -> list[str]:
        self.posts = self.vectoriser.update(self.posts, table, merge)
        self.history = merge.history
        for cached in ("_name_shares", "_full_builder"):  # they were made from the old history
            vars(self).pop(cached, None)

        reasons = []
        if self.config.pictures and not self.feature_sets() and table.filled("image"):
            reasons.append("The new posts have pictures, and the run learned from none, so it does not read them.")
        if not self.by_time and self._uses_times(table):
            reasons.append("The new posts have times, and the run learned without, so it does not favour recent ones.")
        chose_english = self.config.encoder == "auto" and self.vectoriser.encoder == ENGLISH
        if chose_english and len(table) >= POSTS_TO_JUDGE_LANGUAGE and not is_english(self.history.texts(table)):
            reasons.append("Many of the new posts are not in English, which is all that the run's encoder knows.")
        return reasons

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """Each word's and region's share in the match with the posts in the user's memory."""
        vectors = self._vectors(queries)
        is_chosen = queries.candidates.users == users[queries.candidates.queries]
        memory_posts = self._whole_lists(queries, vectors).evidence.memory_posts[is_chosen]
        memories = [self.posts[posts[posts != NO_POST]] for posts in memory_posts]
        region_weights = self._region_weights(queries.table, memories)
        word_numbers = self.vectoriser.lexicons[WORDS].numbers

        attention = []
        for query, words in enumerate(self.history.words(queries.table)):
            shares = vectors.lexical[WORDS][query].toarray()[0] * row_sums(memories[query].lexical[WORDS].T)
            word_weights = [float(shares[word_numbers[word]]) if word in word_numbers else 0.0 for word in words]
            regions = None if region_weights is None else region_weights[query].tolist()
            attention.append(Attention(words, word_weights, regions))
        return attention

    def feature_sets(self) -> list[str]:
        return self.vectoriser.feature_sets

    def state(self) -> State:
        vocabulary, tensors = self.vectoriser.state(self.posts)
        vocabulary |= {"by_time": self.by_time, "constants": asdict(self.constants)}
        return vocabulary, tensors | prefixed("network", self.network.state_dict())

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.constants = Constants(**FORMAT_1 | vocabulary.get("constants", {}))
        self.by_time = vocabulary["by_time"]
        self.vectoriser = Vectoriser(self.config, self.resources)
        self.posts = self.vectoriser.restore(vocabulary, tensors)
        self._build_network(len(tensors["network/centre"]))
        self.network.load_state_dict(under("network", tensors))
        self.network.to(self.resources.device).eval()

    def evidence_builder(self, view: View) -> EvidenceBuilder:
        """The builder of the full view is kept, as nearly every prediction uses it."""
        return self._full_builder if view is self.history.full_view else self._new_builder(view)

    @cached_property
    def _full_builder(self) -> EvidenceBuilder:
        return self._new_builder(self.history.full_view)

    def _new_builder(self, view: View) -> EvidenceBuilder:
        return EvidenceBuilder(view, self.posts, self._name_shares, self.by_time, self.config.memories, self.constants)

    @cached_property
    def _name_shares(self) -> sparse.csr_matrix:
        return name_shares(self.history.users, self.vectoriser.lexicons[WORDS].numbers, self.constants)

    @property
    def _is_linear(self) -> bool:
        return self.config.variant in LINEAR_VARIANTS

    def _uses_times(self, table: Table) -> bool:
        return table.is_dated and self.config.splits_by_time(has_times=True)

    def _weight_decay(self) -> float:
        """Less for more authors. With few, the network learns their own habits, which do not last."""
        if self._is_linear:
            return self.config.weight_decay
        authors = len(np.unique(self.history.full_view.mention_authors))
        return self.config.weight_decay * min(1, math.sqrt(AUTHORS_AT_FULL_DECAY / authors))

    def _build_network(self, feature_count: int) -> None:
        if self._is_linear:
            self.network = LinearNetwork(feature_count)
        else:
            self.network = RelevanceNetwork(feature_count, self.posts, self.config, self.constants)

    def _vectors(self, queries: Queries) -> PostVectors:
        return self.vectoriser.transform(queries.table, self.history)

    def _training_lists(self, table: Table) -> CandidateLists:
        """Each training post's evidence comes from a view that hides the post, as a new post's will."""
        parts = []
        for posts, view in self.history.training_views(self.by_time, self.constants.parts):
            queries = Queries(table.take(posts), view, self.config)
            parts.append(self._labelled_lists(queries, self.posts[posts]))
        return CandidateLists.join(parts)

    def _whole_lists(self, queries: Queries, vectors: PostVectors) -> CandidateLists:
        """Every query with all its candidates, and no labels."""
        candidates = queries.candidates
        evidence = self.evidence_builder(queries.view).build(vectors, queries.authors, candidates)
        unmarked = np.zeros(len(candidates.users), bool)
        return CandidateLists(vectors.dense, candidates.starts, evidence, truth=unmarked, is_sampled=unmarked)

    def _labelled_lists(self, queries: Queries, vectors: PostVectors) -> CandidateLists:
        """The queries that mention one of their candidates, each with a sample of its later false candidates."""
        candidates = queries.candidates
        is_sampled = (candidates.places >= self.constants.leading) & ~queries.truth & self.constants.extended
        is_drawn = np.random.default_rng(self.config.seed).integers(SAMPLING, size=len(is_sampled)) == 0
        kept_queries = np.unique(candidates.queries[queries.truth])
        is_kept = np.isin(candidates.queries, kept_queries) & (~is_sampled | is_drawn)

        kept = candidates.only(is_kept)
        vectors = vectors[kept_queries]
        evidence = self.evidence_builder(queries.view).build(vectors, queries.authors[kept_queries], kept)
        return CandidateLists(vectors.dense, kept.starts, evidence, queries.truth[is_kept], is_sampled[is_kept])

    def _batches(self, lists: CandidateLists, order: Iterable[np.ndarray]) -> Iterator[Batch]:
        post_vectors = self.posts.dense if self.network.reads_memory else None
        return (lists.batch(queries, post_vectors) for queries in order)

    def _batches_on_device(self, lists: CandidateLists) -> Iterator[Batch]:
        order = in_order(len(lists), self.config.batch_size)
        return prefetch(self._batches(lists, order), self.resources.device)

    def _loss(self, batch: Batch) -> Tensor:
        pair_logits = self.network(batch) + batch["is_sampled"] * math.log(SAMPLING)
        logits = torch.full_like(batch["truth"], MASKED).index_put((batch["query"], batch["place"]), pair_logits)
        return LOSSES[self.config.variant](logits, batch["truth"], batch["is_listed"])

    def _validation_score(self, lists: CandidateLists) -> float:
        """Minus the mean loss of a query."""
        total = sum(self._loss(batch) * len(batch["truth"]) for batch in self._batches_on_device(lists))
        return -float(total) / len(lists)

    def _region_weights(self, table: Table, memories: list[PostVectors]) -> np.ndarray | None:
        """(posts, regions): how well each region of a post's picture matches the pictures in its memory."""
        if PICTURE not in self.posts.dense:
            return None
        sums = []
        for memory in memories:
            _, pictures = memory.dense[PICTURE].present()
            sums.append(pictures.sum(0, dtype=np.float32))
        return self.vectoriser.region_matches(table, np.stack(sums))
