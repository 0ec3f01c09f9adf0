"""Data for the paper's network and its neural comparisons: word numbers, picture rows and users' memories."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor

from models.camn.history import Candidates, at
from models.camn.paper.cache import KeyCache
from models.camn.paper.comparisons import NETWORKS, QueryNetwork
from models.camn.paper.memories import choose_memories
from models.camn.paper.network import CamnNetwork, Memory
from models.camn.paper.slots import lay_out, plan
from models.camn.ranker import Attention, Queries, Ranker, State
from models.camn.scoring import hits
from models.devices import inference
from models.pictures.bank import ImageBank
from models.tensors import prefixed, under
from models.text.words import STOP_WORDS, Vocabulary
from models.training.loader import Batch, prefetch, to_device
from models.training.loop import Trainer
from stores.errors import InputError, MissingRow
from stores.tables import Table

MAX_WORDS = 100_000
LEAST_STEPS = 15  # in an epoch; fewer than elsewhere, as these steps are slow and patience is long
FULL_RATE_BATCH = 128  # a small table's batches are below this, and their learning rate shrinks in step
TIE_BREAK = 0.01  # on a small validation part many epochs share an MRR; the surer one is kept
PREDICTED_AT_ONCE = {"cpu": 32, "cuda": 1024}  # queries; on a CPU, what stays in its cache


@dataclass
class Asked:
    """Queries as arrays."""

    words: np.ndarray  # (queries, T)
    pictures: ImageBank | None
    authors: np.ndarray
    candidates: Candidates
    truth: np.ndarray
    visible: np.ndarray  # the history's posts that these queries may read
    posts: np.ndarray  # in training, each query's own number in the history; otherwise -1
    learned: np.ndarray  # the pairs that count in the loss


class PaperRanker(Ranker):
    """Trains and scores with the paper's network or one of its neural comparisons."""

    network: CamnNetwork | QueryNetwork

    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        asked = self.prepare(table)
        held_out = self.asked(validation) if validation else None
        size = self.batch_size(len(asked.authors))

        def validate() -> float:
            assert held_out
            logits = self.logits(held_out, self.new_cache())
            mrr = np.mean(1 / hits(held_out.candidates, held_out.truth, logits)[0])
            return float(mrr - TIE_BREAK * np.mean(np.abs(expit(logits) - held_out.truth)))

        def epoch(rng: np.random.Generator) -> Iterator[Batch]:
            return self.batches(asked, plan(asked.authors, asked.candidates, size, rng), remembering=True)

        steps = len(plan(asked.authors, asked.candidates, size, np.random.default_rng(0)))
        rate = self.config.learning_rate * min(1, size / min(FULL_RATE_BATCH, self.config.batch_size))
        scorer = validate if held_out else None
        trainer.fit(
            "camn", self.network, epoch, self.loss, scorer, learning_rate=rate, steps=steps, least_steps=LEAST_STEPS
        )

    def prepare(self, table: Table) -> Asked:
        """Choose the vocabulary and each user's memory, build the network, and give the training queries."""
        config, history = self.config, self.history
        posts = [[word for word in post if word not in STOP_WORDS] for post in self.history.words(table)]
        self.vocabulary = Vocabulary.build(posts, config.min_count, MAX_WORDS)
        words = self.vocabulary.encode(self._known(posts), config.words)

        self.features = (config.features or ("vgg16",))[0] if config.pictures and table.has_images else None
        hashes = table.image_hashes if self.features else [None] * len(table)
        pictured = np.array([value is not None for value in hashes])
        self.memory_posts = choose_memories(history, pictured, config.memories, config.seed)  # (users, N)
        self.memory_words = words[self.memory_posts] * (self.memory_posts >= 0)[..., None]
        self.memory_hashes = [
            hashes[post] if post >= 0 and self._has_memories else None for post in self.memory_posts.ravel()
        ]

        queries = Queries(table.take(history.queries), history.everything, config)
        asked = self.asked(queries, words[history.queries])
        asked.posts = history.queries
        asked.learned = _listed_without_own_mention(queries)
        if self.features and len(self.memory_pictures.shape) == 1:
            raise InputError(
                f"{config.variant} attends to regions, which {self.features} lacks. Use vgg16 or a ResNet."
            )
        self._build(self.memory_pictures.shape[-1] if self.features else 0)
        # From a bias of zero, training spends the whole network on saying that most pairs are no mention.
        truth = asked.truth[asked.learned]
        torch.nn.init.constant_(self.network.bias, logit((truth.sum() + 0.5) / (len(truth) + 1)))
        return asked

    def asked(self, queries: Queries, words: np.ndarray | None = None) -> Asked:
        if words is None:
            words = self.vocabulary.encode(self._known(self.history.words(queries.table)), self.config.words)
        pictures = self.resources.pictures.bank(self.features, queries.table) if self.features else None
        posts = np.full(len(queries), -1)
        truth, visible = queries.truth, queries.view.visible
        return Asked(words, pictures, queries.authors, queries.candidates, truth, visible, posts, np.ones_like(truth))

    def batches(self, asked: Asked, groups: Iterable[list[np.ndarray]], remembering: bool) -> Iterator[Batch]:
        """With `remembering`, a batch brings its users' histories along; otherwise they come from the cache."""
        for slots in (lay_out(part, asked.authors, asked.candidates) for part in groups):
            batch: Batch = {
                "words": asked.words[slots.queries],
                "slot_queries": slots.slot_queries,
                "slot_users": slots.users,
                "slots": slots,
                "truth": asked.truth[slots.pairs].astype(np.float32),
                "learned": (slots.pairs >= 0) & asked.learned[slots.pairs],
            }
            if asked.pictures:
                rows = asked.pictures.rows[slots.queries]
                batch |= {"pictures": asked.pictures.gather(rows), "pictured": rows >= 0}
            if isinstance(self.network, CamnNetwork):
                posts = self.memory_posts[slots.users][..., None]  # (2, S, N, 1)
                own = asked.posts[slots.queries][slots.slot_queries][:, None]  # (S, 1, Q)
                batch["readable"] = (posts >= 0) & asked.visible[posts] & (posts != own)
                if self.features:
                    batch["memory_pictured"] = self.memory_rows[slots.users] >= 0
                if remembering:
                    users, readers = np.unique(slots.users, return_inverse=True)
                    batch |= {"readers": readers.reshape(2, -1), **self._histories(users)}
            yield batch

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch, self._remember(batch) if "readers" in batch else {})
        losses = F.binary_cross_entropy_with_logits(logits, batch["truth"], reduction="none")  # eq. 29
        return (losses * batch["learned"]).sum() / batch["learned"].sum().clamp_min(1)

    def score(self, queries: Queries) -> np.ndarray:
        return self.logits(self.asked(queries), self._cache)

    def logits(self, asked: Asked, cache: KeyCache) -> np.ndarray:
        """`cache` keeps users' memory keys from batch to batch and call to call, while the weights stand."""
        groups = plan(asked.authors, asked.candidates, PREDICTED_AT_ONCE[self.resources.device.type])
        pairs, values = [np.zeros(0, np.int64)], [torch.zeros(0, device=self.resources.device)]
        with inference(self.resources.device, self.config.precision):
            for batch in prefetch(self.batches(asked, groups, remembering=False), self.resources.device):
                if isinstance(self.network, CamnNetwork):
                    batch["readers"] = cache.rows(batch["slots"].users)
                pairs.append(batch["slots"].pairs.ravel())
                values.append(self.network(batch, cache.memory).flatten())
        logits = np.zeros(len(asked.candidates.users) + 1, np.float32)  # padding lands in the last place
        logits[np.concatenate(pairs)] = torch.cat(values).cpu().numpy()
        return logits[:-1]

    def new_cache(self) -> KeyCache:
        return KeyCache(lambda users: self._remember(self._histories(users)), len(self.memory_posts))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        asked, posts = self.asked(queries), self._known(self.history.words(queries.table))
        groups = [list(np.arange(len(queries))[:, None])]
        with inference(self.resources.device, self.config.precision):
            (batch,) = prefetch(self.batches(asked, groups, remembering=False), self.resources.device)
            weights = [None if w is None else w.float().tolist() for w in self.network.read(batch)[2:]]
        return [Attention(post[: self.config.words], *(w and w[i] for w in weights)) for i, post in enumerate(posts)]

    def notes(self) -> list[str]:
        mentioned = np.unique(self.history.mention_users)
        silent = len(np.setdiff1d(mentioned, self.history.authors))
        if not silent or not isinstance(self.network, CamnNetwork):
            return []
        return [
            f"{silent:,} of {len(mentioned):,} mentioned users wrote no training post. This variant is meant to know a "
            "user by their own posts. Add their posts, or use the default variant."
        ]

    def feature_sets(self) -> list[str]:
        return [self.features] if self.features else []

    def state(self) -> State:
        vocabulary = {"words": self.vocabulary.words, "features": self.features, "memory_pictures": self.memory_hashes}
        memories = {"posts": self.memory_posts, "words": self.memory_words.astype(np.int32)}
        return vocabulary, prefixed("memory", memories) | prefixed("network", self.network.state_dict())

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary, self.features = Vocabulary(vocabulary["words"]), vocabulary["features"]
        self.memory_posts, self.memory_words = tensors["memory/posts"].numpy(), tensors["memory/words"].long().numpy()
        self.memory_hashes = vocabulary["memory_pictures"]
        self._build(tensors["network/encoder.project.weight"].shape[1] if self.features else 0)
        lacking = self.network.release_weights() if isinstance(self.network, CamnNetwork) else {}
        self.network.load_state_dict(lacking | under("network", tensors))
        self.network.to(self.resources.device).eval()

    def _build(self, channels: int) -> None:
        sizes = self.config, len(self.vocabulary), channels
        comparison = NETWORKS.get(self.config.variant)
        self.network = comparison(*sizes, len(self.history.users)) if comparison else CamnNetwork(*sizes)
        self._cache = self.new_cache()

    @property
    def _has_memories(self) -> bool:
        return self.config.variant not in NETWORKS

    def _known(self, posts: list[list[str]]) -> list[list[str]]:
        """Section 4.2: without stop words and rare words."""
        return [[word for word in post if word in self.vocabulary.numbers] for post in posts]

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
    def memory_rows(self) -> np.ndarray:
        return self.memory_pictures.rows.reshape(self.memory_posts.shape)

    def _histories(self, users: np.ndarray) -> Batch:
        pictures = self.memory_pictures.gather(self.memory_rows[users]) if self.features else None
        return {"memory_words": torch.from_numpy(self.memory_words[users]), "memory_pictures": pictures}

    def _remember(self, batch: Batch) -> Memory:
        assert isinstance(self.network, CamnNetwork)
        histories = (to_device(batch[name], self.resources.device) for name in ("memory_words", "memory_pictures"))
        return self.network.remember(*histories)


def _listed_without_own_mention(queries: Queries) -> np.ndarray:
    """For each pair of training queries, false if only the query's own mention made the user a candidate.

    A new post is never offered such a user, and to train on the pair would leak its answer.
    """
    candidates = queries.candidates
    mentions = at(queries.view.counts, queries.authors[candidates.queries], candidates.users)
    return ~(queries.truth & (mentions == 1))
