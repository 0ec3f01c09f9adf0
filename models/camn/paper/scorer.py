"""Trains and scores with the paper's network or one of its neural comparisons.

Shapes: S slots, Q queries in a slot, N posts in a memory, T words.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor

from models.camn.arrays import NO_POST, entries
from models.camn.candidates import Candidates
from models.camn.metrics import Hits
from models.camn.paper.cache import MemoryCache
from models.camn.paper.comparisons import NETWORKS, QueryNetwork
from models.camn.paper.memories import choose_memories
from models.camn.paper.network import CamnNetwork, Memory
from models.camn.paper.slots import NO_PAIR, QueryGroups, Slots, lay_out, plan
from models.camn.queries import Queries
from models.camn.scorer import Attention, Scorer, State
from models.devices import inference
from models.pictures.bank import ImageBank
from models.tensors import prefixed, under
from models.text.words import STOP_WORDS, Vocabulary
from models.training.loader import Batch, prefetch, to_device
from models.training.loop import Trainer
from stores.errors import InputError
from stores.sets import MissingRow
from stores.tables import Table

DEFAULT_FEATURES = "vgg16"
MAX_WORDS = 100_000
LEAST_STEPS = 15  # in an epoch; fewer than elsewhere, as these steps are slow and patience is long
FULL_RATE_BATCH = 128  # a small table's batches are below this, and their learning rate shrinks in step
TIE_BREAK = 0.01  # on a small validation part many epochs share an MRR; the surer one is kept
PREDICTED_AT_ONCE = {"cpu": 32, "cuda": 1024}  # queries; on a CPU, what stays in its cache


@dataclass
class QueryArrays:
    """Queries in the form that batches are cut from."""

    words: np.ndarray  # (queries, T)
    pictures: ImageBank | None
    authors: np.ndarray
    candidates: Candidates
    truth: np.ndarray
    visible: np.ndarray  # marks the history's posts that these queries may read
    posts: np.ndarray  # in training, each query's own number in the history; otherwise NO_POST
    in_loss: np.ndarray  # marks the pairs that are trained on


class PaperScorer(Scorer):
    """Gives a network its word numbers, pictures and users' memories, and trains it pair by pair."""

    network: CamnNetwork | QueryNetwork

    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        arrays = self.prepare(table)
        batch_size = self.batch_size(len(arrays.authors))
        rate_share = min(1, batch_size / min(FULL_RATE_BATCH, self.config.batch_size))
        plan_epoch = partial(plan, arrays.authors, arrays.candidates, batch_size)
        trainer.fit(
            "camn",
            self.network,
            lambda rng: self.batches(arrays, plan_epoch(rng), with_memories=True),
            self.loss,
            partial(self._validation_score, self._arrays(validation)) if validation else None,
            learning_rate=self.config.learning_rate * rate_share,
            steps=len(plan_epoch(np.random.default_rng(0))),
            least_steps=LEAST_STEPS,
        )

    def prepare(self, table: Table) -> QueryArrays:
        """Choose the vocabulary and each user's memory, build the network, and give the training queries."""
        config = self.config
        posts = [[word for word in post if word not in STOP_WORDS] for post in self.history.words(table)]
        self.vocabulary = Vocabulary.build(posts, config.min_count, MAX_WORDS)
        words = self._word_numbers(posts)
        self.features = None
        if config.pictures and table.has_images:
            self.features = config.features[0] if config.features else DEFAULT_FEATURES
        self._choose_memories(table, words)

        labelled = self.history.labelled_posts
        queries = Queries(table.take(labelled), self.history.full_view, config)
        arrays = self._arrays(queries, words[labelled])
        arrays.posts = labelled
        arrays.in_loss = ~_is_listed_by_own_mention(queries)

        self._build_network(self._picture_channels())
        # From a bias of zero, training spends the whole network on saying that most pairs are no mention.
        truth = arrays.truth[arrays.in_loss]
        base_rate = (truth.sum() + 0.5) / (len(truth) + 1)
        torch.nn.init.constant_(self.network.bias, logit(base_rate))
        return arrays

    def batches(self, arrays: QueryArrays, planned: Iterable[QueryGroups], with_memories: bool) -> Iterator[Batch]:
        """In training a batch holds its users' memories. In prediction they come from the cache."""
        for groups in planned:
            slots = lay_out(groups, arrays.authors, arrays.candidates)
            batch: Batch = {
                "words": arrays.words[slots.queries],
                "slot_queries": slots.slot_queries,
                "slot_users": slots.users,
                "slots": slots,
                "truth": arrays.truth[slots.pairs].astype(np.float32),
                "in_loss": (slots.pairs != NO_PAIR) & arrays.in_loss[slots.pairs],
            }
            if arrays.pictures:
                rows = arrays.pictures.rows[slots.queries]
                batch |= {"pictures": arrays.pictures.gather(rows), "has_picture": rows >= 0}
            if self._has_memories:
                batch |= self._memory_masks(arrays, slots)
            if self._has_memories and with_memories:
                users, rows = np.unique(slots.users, return_inverse=True)
                batch |= {"memory_rows": rows.reshape(2, -1), **self._memories_of(users)}
            yield batch

    def loss(self, batch: Batch) -> Tensor:
        memory = self._encode_memories(batch) if self._has_memories else {}
        logits = self.network(batch, memory)
        losses = F.binary_cross_entropy_with_logits(logits, batch["truth"], reduction="none")  # eq. 29
        return (losses * batch["in_loss"]).sum() / batch["in_loss"].sum().clamp_min(1)

    def score(self, queries: Queries) -> np.ndarray:
        return self.logits(self._arrays(queries), self._cache)

    def logits(self, arrays: QueryArrays, cache: MemoryCache) -> np.ndarray:
        """A logit for each pair. `cache` may be used again for as long as the weights stay the same."""
        device = self.resources.device
        planned = plan(arrays.authors, arrays.candidates, PREDICTED_AT_ONCE[device.type])
        pairs = [np.zeros(0, np.int64)]
        values = [torch.zeros(0, device=device)]
        with inference(self.resources.device, self.config.precision):
            for batch in prefetch(self.batches(arrays, planned, with_memories=False), device):
                if self._has_memories:
                    batch["memory_rows"] = cache.rows(batch["slots"].users)
                pairs.append(batch["slots"].pairs.ravel())
                values.append(self.network(batch, cache.memory).flatten())
        logits = np.zeros(len(arrays.candidates.users) + 1, np.float32)  # NO_PAIR lands in the last place
        logits[np.concatenate(pairs)] = torch.cat(values).cpu().numpy()
        return logits[:-1]

    def new_cache(self) -> MemoryCache:
        return MemoryCache(lambda users: self._encode_memories(self._memories_of(users)), len(self.memory_posts))

    def format_1_scores(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """The weights of each query's co-attention, which do not depend on the user."""
        groups = [np.array([query]) for query in range(len(queries))]
        batches = self.batches(self._arrays(queries), [groups], with_memories=False)
        with inference(self.resources.device, self.config.precision):
            (batch,) = prefetch(batches, self.resources.device)
            vectors = self.network.encode_query(batch)
        posts = self._known_words(self.history.words(queries.table))
        return [
            Attention(post[: self.config.words], _row(vectors.word_weights, i), _row(vectors.region_weights, i))
            for i, post in enumerate(posts)
        ]

    def notes(self) -> list[str]:
        mentioned = np.unique(self.history.mention_users)
        without_posts = np.setdiff1d(mentioned, self.history.authors)
        if not len(without_posts) or not self._has_memories:
            return []
        return [
            f"{len(without_posts):,} of {len(mentioned):,} mentioned users wrote no training post. This variant is "
            "meant to know a user by their own posts. Add their posts, or use the default variant."
        ]

    def feature_sets(self) -> list[str]:
        return [self.features] if self.features else []

    def state(self) -> State:
        vocabulary = {"words": self.vocabulary.words, "features": self.features, "memory_pictures": self.memory_hashes}
        memories = {"posts": self.memory_posts, "words": self.memory_words.astype(np.int32)}
        return vocabulary, prefixed("memory", memories) | prefixed("network", self.network.state_dict())

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary = Vocabulary(vocabulary["words"])
        self.features = vocabulary["features"]
        self.memory_posts = tensors["memory/posts"].numpy()
        self.memory_words = tensors["memory/words"].long().numpy()
        self.memory_hashes = vocabulary["memory_pictures"]
        self._build_network(tensors["network/encoder.project.weight"].shape[1] if self.features else 0)
        defaults = self.network.format_1_defaults() if isinstance(self.network, CamnNetwork) else {}
        self.network.load_state_dict(defaults | under("network", tensors))
        self.network.to(self.resources.device).eval()

    @cached_property
    def memory_pictures(self) -> ImageBank:
        assert self.features
        try:
            return self.resources.pictures.bank(self.features, self.memory_hashes)
        except MissingRow as error:
            raise InputError(
                f"The {self.config.variant} variant reads its users' earlier pictures from the store, and "
                f"{self.resources.store.path} lacks some. Use the store that it was trained on, with the new "
                "pictures extracted into it."
            ) from error

    @cached_property
    def memory_picture_rows(self) -> np.ndarray:
        """(users, N): rows of `memory_pictures`, or -1 for no picture."""
        return self.memory_pictures.rows.reshape(self.memory_posts.shape)

    @property
    def _has_memories(self) -> bool:
        return self.config.variant not in NETWORKS

    def _choose_memories(self, table: Table, words: np.ndarray) -> None:
        hashes = table.image_hashes if self.features else [None] * len(table)
        has_picture = np.array([value is not None for value in hashes])
        self.memory_posts = choose_memories(self.history, has_picture, self.config.memories, self.config.seed)
        is_filled = self.memory_posts != NO_POST  # (users, N)
        self.memory_words = words[self.memory_posts] * is_filled[..., None]
        self.memory_hashes = [
            hashes[post] if post != NO_POST and self._has_memories else None for post in self.memory_posts.ravel()
        ]

    def _picture_channels(self) -> int:
        if not self.features:
            return 0
        if len(self.memory_pictures.shape) == 1:
            raise InputError(
                f"{self.config.variant} attends to regions, which {self.features} lacks. Use vgg16 or a ResNet."
            )
        return self.memory_pictures.shape[-1]

    def _build_network(self, channels: int) -> None:
        if self._has_memories:
            self.network = CamnNetwork(self.config, len(self.vocabulary), channels)
        else:
            comparison = NETWORKS[self.config.variant]
            self.network = comparison(self.config, len(self.vocabulary), channels, len(self.history.users))
        self._cache = self.new_cache()

    def _known_words(self, posts: list[list[str]]) -> list[list[str]]:
        """The posts without stop words and rare words, as in section 4.2."""
        return [[word for word in post if word in self.vocabulary.numbers] for post in posts]

    def _word_numbers(self, posts: list[list[str]]) -> np.ndarray:
        return self.vocabulary.encode(self._known_words(posts), self.config.words)

    def _arrays(self, queries: Queries, words: np.ndarray | None = None) -> QueryArrays:
        """`words` are the queries' word numbers, if the caller already has them."""
        if words is None:
            words = self._word_numbers(self.history.words(queries.table))
        return QueryArrays(
            words=words,
            pictures=self.resources.pictures.bank(self.features, queries.table) if self.features else None,
            authors=queries.authors,
            candidates=queries.candidates,
            truth=queries.truth,
            visible=queries.view.visible,
            posts=np.full(len(queries), NO_POST),
            in_loss=np.ones_like(queries.truth),
        )

    def _memory_masks(self, arrays: QueryArrays, slots: Slots) -> Batch:
        """Which posts of each slot's two memories each query may read, and which of them have a picture."""
        posts = self.memory_posts[slots.users][..., None]  # (2, S, N, 1)
        query_posts = arrays.posts[slots.queries][slots.slot_queries][:, None]  # (S, 1, Q)
        masks = {"is_readable": (posts != NO_POST) & arrays.visible[posts] & (posts != query_posts)}
        if self.features:
            masks["memory_has_picture"] = self.memory_picture_rows[slots.users] >= 0
        return masks

    def _memories_of(self, users: np.ndarray) -> Batch:
        pictures = self.memory_pictures.gather(self.memory_picture_rows[users]) if self.features else None
        return {"memory_words": torch.from_numpy(self.memory_words[users]), "memory_pictures": pictures}

    def _encode_memories(self, batch: Batch) -> Memory:
        assert isinstance(self.network, CamnNetwork)
        words = to_device(batch["memory_words"], self.resources.device)
        pictures = to_device(batch["memory_pictures"], self.resources.device)
        return self.network.encode_memories(words, pictures)

    def _validation_score(self, arrays: QueryArrays) -> float:
        logits = self.logits(arrays, self.new_cache())
        mrr = np.mean(1 / Hits.of(arrays.candidates, arrays.truth, logits).first_rank)
        mean_error = np.mean(np.abs(expit(logits) - arrays.truth))
        return float(mrr - TIE_BREAK * mean_error)


def _is_listed_by_own_mention(queries: Queries) -> np.ndarray:
    """Marks the pairs of training queries whose user is a candidate only because the query itself mentions them.

    A new post is never offered such a user, and to train on the pair would leak its answer.
    """
    candidates = queries.candidates
    mentions = entries(queries.view.mention_counts, queries.authors[candidates.queries], candidates.users)
    return queries.truth & (mentions == 1)


def _row(weights: Tensor | None, row: int) -> list[float] | None:
    return None if weights is None else weights[row].float().tolist()
