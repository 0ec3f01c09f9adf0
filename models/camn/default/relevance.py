"""The default: a cross-attention memory chosen by relevance, beside counts, recency and direct matches.

PMPR and CAR are linear scores over the same evidence.
Shapes: B queries, R pairs, P distinct remembered posts, K memory slots, d dimensions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.default.constants import FORMAT_1, Constants
from models.camn.default.evidence import KINDS, Evidence, Witness
from models.camn.default.vectors import Vectoriser, Vectors
from models.camn.history import View
from models.camn.ranker import Attention, Queries, Ranker, State
from models.devices import uses_bfloat16
from models.tensors import MASKED, as_compute, masked_softmax, prefixed, under, weighted
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.tables import Table


class RelevanceNetwork(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, config: CamnConfig, features: int, channels: int, width: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        # It starts as a plain sum of the evidence, which is a fair ranking for a table too small to learn from.
        self.linear = nn.Linear(features, 1, bias=False)
        nn.init.constant_(self.linear.weight, 0.05)
        self.is_linear = config.variant != "relevance"
        if self.is_linear:
            return
        d = config.dimension
        self.dropout = nn.Dropout(config.dropout)
        self.post = nn.Parameter(torch.randn(width, d))  # for queries and memories alike, so that they can match
        self.match = nn.Linear(channels + 1, d)
        self.kind = nn.Parameter(torch.zeros(len(KINDS), d))
        self.start = nn.Linear(features, d)
        self.guides = nn.ModuleList(nn.Linear(d, d) for _ in range(config.hops))
        last = nn.Linear(hidden, 1, bias=False)
        self.head = nn.Sequential(nn.Linear(features + d, hidden), nn.GELU(), last)
        nn.init.zeros_(last.weight)

    def forward(self, batch: Batch) -> Tensor:
        """A logit for each pair."""
        features = ((batch["features"].float() - self.centre) / self.scale).clamp(-8, 8)
        inputs = [] if self.is_linear else [features, self._read(batch, features).float()]
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 logits would tie
            logits = self.linear(features)
            if inputs:
                logits = logits + self.head(torch.cat(inputs, dim=1))
        return logits[: len(batch["place"]), 0]  # without the padding

    def _read(self, batch: Batch, features: Tensor) -> Tensor:
        state = self.start(features)  # (R, d)
        if not self.guides:
            return state
        queries = torch.tanh(self.dropout(as_compute(batch["queries"]) @ self.post))
        query = _rows(queries, batch["padded_query"])  # (R, d)
        keys = torch.tanh(as_compute(batch["posts"]) @ self.post)  # (P, d), once for the batch
        memory = self.match(4 * as_compute(batch["matches"]))  # (R, K, d)
        kinds = self.kind.repeat_interleave(memory.shape[1] // len(KINDS), dim=0).to(memory.dtype)
        recalled = _rows(keys, batch["memories"].flatten()).view_as(memory)
        memory = (memory + kinds).addcmul_(recalled, query[:, None]).tanh_()  # eq. 19
        for guide in self.guides:
            scores = (memory * torch.tanh(guide(state))[:, None]).sum(-1)
            weights = masked_softmax(scores, batch["filled"])  # eq. 20
            state = state + weighted(weights, memory)  # eq. 21 and 22
        return state


def _rows(table: Tensor, index: Tensor) -> Tensor:
    # index_select is the faster on a CPU. On a GPU its gradient adds in any order, and in the table's own precision.
    return table.index_select(0, index) if table.is_cpu else nn.functional.embedding(index, table)


@dataclass
class Lists:
    """Queries ready for the network: query i has the pairs from starts[i] to starts[i + 1]."""

    vectors: np.ndarray
    starts: np.ndarray
    evidence: Evidence
    truth: np.ndarray


class RelevanceRanker(Ranker):
    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        self.constants = Constants()
        self.by_time = table.is_dated and self.config.splits_by_time(True)
        self.vectoriser = Vectoriser(self.config, self.resources, self.history)
        self.posts = self.vectoriser.fit(table)
        lists = self.training_lists(table)
        self._build(len(lists.evidence.names))
        if len(lists.truth):
            sample = torch.from_numpy(lists.evidence.features[:: 1 + len(lists.truth) // 200_000]).float()
            spread = sample.std(0, correction=0)
            self.network.centre, self.network.scale = sample.mean(0), torch.where(spread > 1e-3, spread, 1)
        count, size = len(lists.vectors), self.batch_size(len(lists.vectors))
        held_out = self._lists(validation, self.vectoriser.transform(validation.table), True) if validation else None

        def validate() -> float:
            assert held_out
            batches = self._on_device(held_out)
            return -float(sum(self._loss(b) * len(b["listed"]) for b in batches)) / len(held_out.vectors)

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
            for posts, view in self.history.training_views(self.by_time)
        ]
        return Lists(
            np.concatenate([part.vectors for part in parts]),
            np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
            Evidence.join([part.evidence for part in parts]),
            np.concatenate([part.truth for part in parts]),
        )

    def score(self, queries: Queries) -> np.ndarray:
        lists = self._lists(queries, self.vectoriser.transform(queries.table), False)
        with self.resources.inference(self.config.precision):
            return torch.cat([self.network(batch) for batch in self._on_device(lists)]).cpu().numpy()

    def attention(self, queries: Queries, users: np.ndarray) -> list[Attention]:
        """Each word's and region's share in the match with the posts that the user's memory recalled."""
        vectors, candidates = self.vectoriser.transform(queries.table), queries.candidates
        chosen = np.flatnonzero(candidates.users == users[candidates.queries])
        recalled = [self.posts[row[row >= 0]] for row in self._lists(queries, vectors, False).evidence.memories[chosen]]
        regions = None
        if "picture" in vectors.dense:
            directions = np.stack([posts.dense["picture"].sum(0, dtype=np.float32) for posts in recalled])
            regions = self.vectoriser.region_matches(queries.table, directions)
        numbers, found = self.vectoriser.lexicons["words"].numbers, []
        for i, (post, posts) in enumerate(zip(self.history.words(queries.table), recalled, strict=True)):
            shares = vectors.lexical["words"][i].toarray()[0] * np.asarray(posts.lexical["words"].sum(axis=0))[0]
            weights = [float(shares[numbers[word]]) if word in numbers else 0.0 for word in post]
            found.append(Attention(post, weights, None if regions is None else regions[i].tolist()))
        return found

    def state(self) -> State:
        vocabulary, tensors = self.vectoriser.state(self.posts)
        vocabulary |= {"by_time": self.by_time, "constants": asdict(self.constants)}
        return vocabulary, tensors | prefixed("network", self.network.state_dict())

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.constants = Constants(**vocabulary.get("constants", FORMAT_1))
        self.by_time = vocabulary["by_time"]
        self.vectoriser = Vectoriser(self.config, self.resources, self.history)
        self.posts = self.vectoriser.restore(vocabulary, tensors)
        self._build(len(tensors["network/centre"]))
        self.network.load_state_dict(under("network", tensors))
        self.network.to(self.resources.device).eval()

    def _build(self, features: int) -> None:
        channels = len(self.posts.channels)
        self.network = RelevanceNetwork(self.config, features, channels, self.posts.width, self.constants.hidden)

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
    def _remembered(self) -> Tensor:
        """(posts, width): what a memory reads of each post. It is converted once, not in every batch."""
        posts = torch.from_numpy(self.posts.joined())
        return posts.bfloat16() if uses_bfloat16(self.resources.device, self.config.precision) else posts

    @cached_property
    def _whole_witness(self) -> Witness:
        return Witness(self.history.everything, self.posts, self.by_time, self.config.memories, self.constants)

    def _witness(self, view: View) -> Witness:
        if view is self.history.everything:
            return self._whole_witness
        return Witness(view, self.posts, self.by_time, self.config.memories, self.constants)

    def _lists(self, queries: Queries, vectors: Vectors, labelled: bool) -> Lists:
        """With `labelled`, only the queries that have a true user among their candidates."""
        candidates, kept, truth = queries.candidates, np.arange(len(queries)), np.zeros(len(queries.candidates.users))
        if labelled:
            kept = np.unique(candidates.queries[queries.truth])
            truth, candidates = queries.truth[np.isin(candidates.queries, kept)], candidates.of(kept)
        evidence = self._witness(queries.view).evidence(vectors[kept], queries.authors[kept], candidates, self._names)
        return Lists(vectors.joined()[kept], candidates.starts, evidence, truth.astype(bool))

    def _on_device(self, lists: Lists) -> Iterator[Batch]:
        order = in_order(len(lists.vectors), self.config.batch_size)
        return prefetch(self._batches(lists, order), self.resources.device)

    def _batches(self, lists: Lists, order: Iterable[np.ndarray]) -> Iterator[Batch]:
        for queries in order:
            lengths = lists.starts[queries + 1] - lists.starts[queries]
            listed = np.arange(lengths.max()) < lengths[:, None]  # (B, longest list)
            query, place = np.nonzero(listed)
            pairs = lists.starts[queries][query] + place
            evidence = lists.evidence[_padded(pairs)]
            posts, memories = np.unique(evidence.memories.clip(0), return_inverse=True)
            truth = np.zeros(listed.shape, np.float32)
            truth[listed] = lists.truth[pairs]
            yield {
                "queries": lists.vectors[queries],
                "posts": self._remembered.index_select(0, torch.from_numpy(_padded(posts))),
                "padded_query": _padded(query),
                "query": query,
                "place": place,
                "features": evidence.features,
                "memories": memories.reshape(evidence.memories.shape),
                "filled": evidence.memories >= 0,
                "matches": evidence.matches,
                "listed": listed,
                "truth": truth,
            }

    def _loss(self, batch: Batch) -> Tensor:
        truth, listed = batch["truth"], batch["listed"]
        logits = torch.full_like(truth, MASKED).index_put((batch["query"], batch["place"]), self.network(batch))
        if self.config.variant == "pmpr":  # each pair on its own, about the odds of a random candidate
            odds = logits - listed.sum(1, keepdim=True).log()
            return F.binary_cross_entropy_with_logits(odds, truth, reduction="sum") / len(truth)
        if self.config.variant == "car":  # a ranking SVM: every true user above every other, by a margin
            ordered = truth[:, :, None] * (listed * (1 - truth))[:, None, :]
            return (F.relu(1 - logits[:, :, None] + logits[:, None, :]) * ordered).sum() / ordered.sum().clamp_min(1)
        return F.cross_entropy(logits, truth / truth.sum(1, keepdim=True))


def _padded(numbers: np.ndarray) -> np.ndarray:
    """Lengthened by at most an eighth, to one of few sizes: a CPU compiles and keeps bfloat16 kernels for each size."""
    step = 1 << max(0, len(numbers).bit_length() - 4)
    return np.pad(numbers, (0, -len(numbers) % step), "edge")
