"""The default: a cross-attention memory chosen by relevance, beside counts, recency and direct matches.

PMPR and CAR are linear scores over its counts, recency and word matches.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from models.camn.default.constants import FORMAT_1, Constants
from models.camn.default.evidence import Evidence, EvidenceBuilder
from models.camn.default.network import RelevanceNetwork
from models.camn.default.vectoriser import Vectoriser
from models.camn.default.vectors import Dense, Vectors
from models.camn.history import Change, View
from models.camn.ranker import Attention, Queries, Ranker, State
from models.devices import inference
from models.tensors import MASKED, prefixed, under
from models.text.encoder import ENGLISH
from models.text.words import is_english
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.tables import Table

THINNING = 5  # past a list's leading candidates, one false user in so many is trained on, and counts for them all
FEWEST_TO_JUDGE = 100  # new posts, to say that they are in another language


@dataclass
class Lists:
    """Queries ready for the network: query i has the pairs from starts[i] to starts[i + 1]."""

    dense: dict[str, Dense]  # the queries' vectors
    starts: np.ndarray
    evidence: Evidence
    truth: np.ndarray
    is_drawn: np.ndarray  # whether the pair stands for THINNING of them

    def __len__(self) -> int:
        return len(self.starts) - 1


class RelevanceRanker(Ranker):
    """Its network reads only evidence and knows no user by number, so it ranks from any history."""

    can_update = True

    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        self.constants = Constants() if self.config.variant == "relevance" else Constants(extended=False, parts=10)
        self.by_time = table.is_dated and self.config.splits_by_time(True)
        self.vectoriser = Vectoriser(self.config, self.resources, self.history)
        self.posts = self.vectoriser.fit(table)
        lists = self.training_lists(table)
        self._build(len(lists.evidence.names))
        if len(lists.truth):
            sample = torch.from_numpy(lists.evidence.features[:: 1 + len(lists.truth) // 50_000]).float()
            spread = sample.std(0, correction=0)
            self.network.centre, self.network.scale = sample.mean(0), torch.where(spread > 1e-3, spread, 1)
        count, size = len(lists), self.batch_size(len(lists))
        held_out = self._lists(validation, self.vectoriser.transform(validation.table), True) if validation else None

        def validate() -> float:
            assert held_out
            batches = self._on_device(held_out)
            return -float(sum(self._loss(b) * len(b["listed"]) for b in batches)) / len(held_out)

        trainer.fit(
            "camn",
            self.network,
            lambda rng: self._batches(lists, shuffled(count, size, rng)),
            self._loss,
            validate if held_out else None,
            steps=-(-count // size),
        )

    def training_lists(self, table: Table) -> Lists:
        """Each training post's evidence comes from a view that it is not in, as a new post's will."""
        parts = [
            self._lists(Queries(table.take(posts), view, self.config), self.posts[posts], True)
            for posts, view in self.history.training_views(self.by_time, self.constants.parts)
        ]
        return Lists(
            {
                name: Dense(channel.values, np.concatenate([part.dense[name].rows for part in parts]))
                for name, channel in self.posts.dense.items()
            },
            np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
            Evidence.join([part.evidence for part in parts]),
            np.concatenate([part.truth for part in parts]),
            np.concatenate([part.is_drawn for part in parts]),
        )

    def score(self, queries: Queries) -> np.ndarray:
        lists = self._lists(queries, self.vectoriser.transform(queries.table), False)
        with inference(self.resources.device, self.config.precision):
            return torch.cat([self.network(batch) for batch in self._on_device(lists)]).cpu().numpy()

    def update(self, table: Table, change: Change) -> list[str]:
        self.posts = self.vectoriser.update(self.posts, table, change)
        self.history = change.history
        for name in ("_names", "_whole_builder"):
            vars(self).pop(name, None)
        reasons = []
        if self.config.pictures and not self.vectoriser.sets and table.filled("image"):
            reasons.append("The new posts have pictures, and the run learned from none, so it does not read them.")
        if not self.by_time and table.is_dated and self.config.splits_by_time(True):
            reasons.append("The new posts have times, and the run learned without, so it does not favour recent ones.")
        chose_english = self.config.encoder == "auto" and self.vectoriser.encoder == ENGLISH
        if chose_english and len(table) >= FEWEST_TO_JUDGE and not is_english(self.history.texts(table)):
            reasons.append("Many of the new posts are not in English, which is all that the run's encoder knows.")
        return reasons

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """Each word's and region's share in the match with the posts that the user's memory recalled."""
        vectors, candidates = self.vectoriser.transform(queries.table), queries.candidates
        chosen = np.flatnonzero(candidates.users == users[candidates.queries])
        recalled = [self.posts[row[row >= 0]] for row in self._lists(queries, vectors, False).evidence.memories[chosen]]
        regions = None
        if "picture" in vectors.dense:
            directions = np.stack([posts.dense["picture"].present()[1].sum(0, dtype=np.float32) for posts in recalled])
            regions = self.vectoriser.region_matches(queries.table, directions)
        numbers, found = self.vectoriser.lexicons["words"].numbers, []
        for i, (post, posts) in enumerate(zip(self.history.words(queries.table), recalled, strict=True)):
            shares = vectors.lexical["words"][i].toarray()[0] * np.asarray(posts.lexical["words"].sum(axis=0))[0]
            weights = [float(shares[numbers[word]]) if word in numbers else 0.0 for word in post]
            found.append(Attention(post, weights, None if regions is None else regions[i].tolist()))
        return found

    def feature_sets(self) -> list[str]:
        return self.vectoriser.sets

    def state(self) -> State:
        vocabulary, tensors = self.vectoriser.state(self.posts)
        vocabulary |= {"by_time": self.by_time, "constants": asdict(self.constants)}
        return vocabulary, tensors | prefixed("network", self.network.state_dict())

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.constants = Constants(**FORMAT_1 | vocabulary.get("constants", {}))
        self.by_time = vocabulary["by_time"]
        self.vectoriser = Vectoriser(self.config, self.resources, self.history)
        self.posts = self.vectoriser.restore(vocabulary, tensors)
        self._build(len(tensors["network/centre"]))
        self.network.load_state_dict(under("network", tensors))
        self.network.to(self.resources.device).eval()

    def _build(self, features: int) -> None:
        channels = len(self.posts.channels)
        self.network = RelevanceNetwork(self.config, features, channels, self.posts.widths, self.constants)

    @cached_property
    def _names(self) -> sparse.csr_matrix:
        """(users, words): the share of the user's name that the word makes up."""
        numbers = self.vectoriser.lexicons["words"].numbers
        shares = sparse.lil_matrix((len(self.history.users) + 1, len(numbers)), dtype=np.float32)
        shortest = self.constants.shortest_name
        for user, whole in enumerate(self.history.users):
            name = whole[: self.constants.longest_name]
            parts = {name[a:b] for a in range(len(name)) for b in range(a + shortest, len(name) + 1)}
            for part in parts & numbers.keys():
                shares[user, numbers[part]] = len(part) / len(name)
        return shares.tocsr()

    @cached_property
    def _whole_builder(self) -> EvidenceBuilder:
        return EvidenceBuilder(self.history.everything, self.posts, self.by_time, self.config.memories, self.constants)

    def _builder(self, view: View) -> EvidenceBuilder:
        if view is self.history.everything:
            return self._whole_builder
        return EvidenceBuilder(view, self.posts, self.by_time, self.config.memories, self.constants)

    def _lists(self, queries: Queries, vectors: Vectors, labelled: bool) -> Lists:
        """With `labelled`, only the queries that have a true user among their candidates."""
        candidates, kept = queries.candidates, np.arange(len(queries))
        truth = is_drawn = np.zeros(len(candidates.users), bool)
        if labelled:
            kept = np.unique(candidates.queries[queries.truth])
            if self.constants.extended:
                places = np.arange(len(candidates.users)) - candidates.starts[candidates.queries]
                is_drawn = (places >= self.constants.leading) & ~queries.truth
            draws = np.random.default_rng(self.config.seed).integers(THINNING, size=len(is_drawn))
            pairs = np.isin(candidates.queries, kept) & (~is_drawn | (draws == 0))
            truth, is_drawn, candidates = queries.truth[pairs], is_drawn[pairs], candidates.only(pairs)
        vectors = vectors[kept]
        evidence = self._builder(queries.view).evidence(vectors, queries.authors[kept], candidates, self._names)
        return Lists(vectors.dense, candidates.starts, evidence, truth, is_drawn)

    def _on_device(self, lists: Lists) -> Iterator[Batch]:
        order = in_order(len(lists), self.config.batch_size)
        return prefetch(self._batches(lists, order), self.resources.device)

    def _batches(self, lists: Lists, order: Iterable[np.ndarray]) -> Iterator[Batch]:
        for queries in order:
            lengths = lists.starts[queries + 1] - lists.starts[queries]
            listed = np.arange(lengths.max()) < lengths[:, None]  # (B, longest list)
            query, place = np.nonzero(listed)
            pairs = lists.starts[queries][query] + place
            evidence = lists.evidence[_padded(pairs)]
            truth = np.zeros(listed.shape, np.float32)
            truth[listed] = lists.truth[pairs]
            batch = {
                "padded_query": _padded(query),
                "query": query,
                "place": place,
                "features": evidence.features,
                "listed": listed,
                "truth": truth,
                "is_drawn": lists.is_drawn[pairs],
            }
            if self.config.hops and not self.network.is_linear:
                posts, memories = np.unique(evidence.memories.clip(0), return_inverse=True)
                batch["memories"] = memories.reshape(evidence.memories.shape)
                batch |= {"filled": evidence.memories >= 0, "matches": evidence.matches}
                batch |= _vectors("queries", lists.dense, queries) | _vectors("posts", self.posts.dense, posts)
            yield batch

    def _loss(self, batch: Batch) -> Tensor:
        truth, listed = batch["truth"], batch["listed"]
        scores = self.network(batch) + batch["is_drawn"] * math.log(THINNING)
        logits = torch.full_like(truth, MASKED).index_put((batch["query"], batch["place"]), scores)
        if self.config.variant == "pmpr":  # each pair on its own, about the odds of a random candidate
            odds = logits - listed.sum(1, keepdim=True).log()
            return F.binary_cross_entropy_with_logits(odds, truth, reduction="sum") / len(truth)
        if self.config.variant == "car":  # a ranking SVM: every true user above every other, by a margin
            ordered = truth[:, :, None] * (listed * (1 - truth))[:, None, :]
            return (F.relu(1 - logits[:, :, None] + logits[:, None, :]) * ordered).sum() / ordered.sum().clamp_min(1)
        return F.cross_entropy(logits, truth / truth.sum(1, keepdim=True))


def _vectors(side: str, channels: dict[str, Dense], posts: np.ndarray) -> Batch:
    """For each channel, the vectors that these posts have after one of zeros, and each post's row among them."""
    batch: Batch = {f"{side} count": len(posts)}
    for name, channel in channels.items():
        present, values = channel[posts].present()
        rows = np.zeros(len(posts), np.int64)
        rows[present] = np.arange(1, len(present) + 1)
        spare = len(_padded(np.arange(1 + len(present)))) - 1 - len(present)
        batch |= {f"{side} {name}": np.pad(values, ((1, spare), (0, 0))), f"{side} {name} rows": rows}
    return batch


def _padded(numbers: np.ndarray) -> np.ndarray:
    """Lengthened by at most an eighth, to one of few sizes: a CPU compiles and keeps bfloat16 kernels for each size."""
    step = 1 << max(0, len(numbers).bit_length() - 4)
    return np.pad(numbers, (0, -len(numbers) % step), "edge")
