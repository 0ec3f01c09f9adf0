"""The default's network, which scores each (query, candidate) pair from its features and its memory.

lists.py describes a batch. Shapes: B queries, R pairs, U distinct posts in memories, K memory slots, F features,
d dimensions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.default.constants import Constants
from models.camn.default.matches import MEMORY_KINDS
from models.camn.default.vectors import PostVectors
from models.tensors import as_compute, masked_softmax, weighted
from models.training.loader import Batch

FIRST_WEIGHT = 0.05  # of every feature: their plain sum is a fair ranking for a table too small to learn from
LARGEST_FEATURE = 8  # in standard deviations from the mean
LEAST_DEVIATION = 1e-3  # a feature that varies less is not scaled
MATCH_SCALE = 4  # brings cosines, which are mostly small, nearer to the scale of the other inputs
CONTEXT_SCALE = 0.3  # slows the learning from a list's context, of which there is one example for each query


class LinearNetwork(nn.Module):
    """A weighted sum of the standardised features. It is the whole network of PMPR and CAR."""

    centre: Tensor
    scale: Tensor
    reads_memory = False

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.linear = nn.Linear(feature_count, 1, bias=False)
        nn.init.constant_(self.linear.weight, FIRST_WEIGHT)

    def standardise_like(self, features: Tensor) -> None:
        """Take each feature's mean and standard deviation from this sample."""
        deviations = features.std(0, correction=0)
        self.centre = features.mean(0)
        self.scale = torch.where(deviations > LEAST_DEVIATION, deviations, 1)

    def forward(self, batch: Batch) -> Tensor:
        """A logit for each pair."""
        features = (batch["features"].float() - self.centre) / self.scale
        logits = self._logits(batch, features.clamp(-LARGEST_FEATURE, LARGEST_FEATURE))
        return logits[: len(batch["place"]), 0]  # without the padding

    def _logits(self, batch: Batch, features: Tensor) -> Tensor:
        with _in_float32(features):
            return self.linear(features)


class RelevanceNetwork(LinearNetwork):
    """Adds a hidden layer to the weighted sum. It reads the features, the memory and the rest of the list."""

    def __init__(self, feature_count: int, posts: PostVectors, config: CamnConfig, constants: Constants) -> None:
        super().__init__(feature_count)
        d = config.dimension
        self.reads_memory = config.hops > 0
        self.dense_widths = posts.dense_widths
        self.leading = constants.leading
        self.dropout = nn.Dropout(config.dropout)
        self.post = nn.Parameter(torch.randn(sum(self.dense_widths.values()), d))  # for queries and memories alike
        self.match = nn.Linear(len(posts.channels) + 1, d)
        self.kind = nn.Parameter(torch.zeros(len(MEMORY_KINDS), d))
        self.start = nn.Linear(feature_count, d)
        self.guides = nn.ModuleList(nn.Linear(d, d) for _ in range(config.hops))
        output = nn.Linear(constants.hidden, 1, bias=False)
        self.head = nn.Sequential(nn.Linear(feature_count + d, constants.hidden), nn.GELU(), output)
        nn.init.zeros_(output.weight)
        self.context = nn.Parameter(torch.zeros(2 * feature_count, constants.hidden)) if constants.extended else None

    def _logits(self, batch: Batch, features: Tensor) -> Tensor:
        state = self.start(features)  # (R, d)
        if self.reads_memory:
            state = self._read_memory(batch, state)
        hidden_layer, activation, output_layer = self.head
        with _in_float32(features):
            weighted_sum = self.linear(features)
            hidden = hidden_layer(torch.cat([features, state.float()], dim=1))
            if self.context is not None:
                context = _list_context(batch, features, self.leading) @ self.context
                hidden = hidden + _take_rows(context, batch["padded_query"])
            return weighted_sum + output_layer(activation(hidden))

    def _read_memory(self, batch: Batch, state: Tensor) -> Tensor:
        """The state (R, d) after each hop has added to it what it attends to."""
        queries = torch.tanh(self.dropout(self._project(batch, "queries")))  # (B, d)
        query = _take_rows(queries, batch["padded_query"])  # (R, d)
        posts = torch.tanh(self._project(batch, "posts"))  # (U, d)
        matches = self.match(MATCH_SCALE * as_compute(batch["memory_matches"]))  # (R, K, d)
        slots_per_kind = matches.shape[1] // len(MEMORY_KINDS)
        kinds = self.kind.repeat_interleave(slots_per_kind, dim=0).to(matches.dtype)  # (K, d)
        slot_posts = _take_rows(posts, batch["memory_rows"].flatten()).view_as(matches)
        memory = (matches + kinds).addcmul_(slot_posts, query[:, None]).tanh_()  # eq. 19
        for guide in self.guides:
            scores = (memory * torch.tanh(guide(state))[:, None]).sum(-1)
            weights = masked_softmax(scores, batch["is_filled"])  # eq. 20
            state = state + weighted(weights, memory)  # eq. 21 and 22
        return state

    def _project(self, batch: Batch, side: str) -> Tensor:
        """(posts, d): for the batch's "queries" or "posts", the sum of their projected dense vectors."""
        total = as_compute(self.post.new_zeros(batch[f"{side} count"], self.post.shape[1]))
        projections = self.post.split(list(self.dense_widths.values()))
        for name, projection in zip(self.dense_widths, projections, strict=False):
            projected = as_compute(batch[f"{side} {name}"]) @ projection
            total = total + _take_rows(projected, batch[f"{side} {name} rows"])
        return total


def _in_float32(features: Tensor) -> torch.autocast:
    """Turns autocast off, as logits in bfloat16 would often tie."""
    return torch.autocast(features.device.type, enabled=False)


def _list_context(batch: Batch, features: Tensor, leading: int) -> Tensor:
    """(B, 2F): each list's highest and mean features. A match says more where no other candidate has one."""
    leading_pairs = (batch["place"] < leading).nonzero()[:, 0]
    lengths = batch["is_listed"][:, :leading].sum(1)
    starts = lengths.cumsum(0) - lengths
    pooled = [F.embedding_bag(leading_pairs, features, starts, mode=mode) for mode in ("max", "mean")]
    return CONTEXT_SCALE * torch.cat(pooled, dim=1)


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    # index_select is the faster on a CPU. On a GPU its gradient adds in any order, and in the table's own precision.
    return table.index_select(0, rows) if table.is_cpu else F.embedding(rows, table)
