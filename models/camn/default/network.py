"""The default's network: a score for each (query, candidate) pair from its evidence and its memory.

Shapes: B queries, R pairs, P distinct remembered posts, K memory slots, d dimensions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.default.constants import Constants
from models.camn.default.evidence import SLOT_KINDS
from models.tensors import as_compute, masked_softmax, weighted
from models.training.loader import Batch

CONTEXT_SCALE = 0.3  # slows the learning from a list's context, of which there is one example for each query


class RelevanceNetwork(nn.Module):
    """`widths` are those of the dense channels."""

    centre: Tensor
    scale: Tensor

    def __init__(
        self, config: CamnConfig, features: int, channels: int, widths: dict[str, int], constants: Constants
    ) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        # It starts as a plain sum of the evidence, which is a fair ranking for a table too small to learn from.
        self.linear = nn.Linear(features, 1, bias=False)
        nn.init.constant_(self.linear.weight, 0.05)
        self.is_linear = config.variant != "relevance"
        if self.is_linear:
            return
        d, hidden = config.dimension, constants.hidden
        self.widths, self.leading = widths, constants.leading
        self.dropout = nn.Dropout(config.dropout)
        self.post = nn.Parameter(torch.randn(sum(widths.values()), d))  # for queries and memories alike
        self.match = nn.Linear(channels + 1, d)
        self.kind = nn.Parameter(torch.zeros(SLOT_KINDS, d))
        self.start = nn.Linear(features, d)
        self.guides = nn.ModuleList(nn.Linear(d, d) for _ in range(config.hops))
        last = nn.Linear(hidden, 1, bias=False)
        self.head = nn.Sequential(nn.Linear(features + d, hidden), nn.GELU(), last)
        nn.init.zeros_(last.weight)
        self.context = nn.Parameter(torch.zeros(2 * features, hidden)) if constants.extended else None

    def forward(self, batch: Batch) -> Tensor:
        """A logit for each pair."""
        features = ((batch["features"].float() - self.centre) / self.scale).clamp(-8, 8)
        inputs = [] if self.is_linear else [features, self._read(batch, features).float()]
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 logits would tie
            logits = self.linear(features)
            if inputs:
                hidden = self.head[0](torch.cat(inputs, dim=1))
                if self.context is not None:
                    context = _context(batch, features, self.leading) @ self.context
                    hidden = hidden + _rows(context, batch["padded_query"])
                logits = logits + self.head[2](self.head[1](hidden))
        return logits[: len(batch["place"]), 0]  # without the padding

    def _read(self, batch: Batch, features: Tensor) -> Tensor:
        state = self.start(features)  # (R, d)
        if not self.guides:
            return state
        queries = torch.tanh(self.dropout(self._project(batch, "queries")))
        query = _rows(queries, batch["padded_query"])  # (R, d)
        keys = torch.tanh(self._project(batch, "posts"))  # (P, d), once for the batch
        memory = self.match(4 * as_compute(batch["matches"]))  # (R, K, d)
        kinds = self.kind.repeat_interleave(memory.shape[1] // SLOT_KINDS, dim=0).to(memory.dtype)
        recalled = _rows(keys, batch["memories"].flatten()).view_as(memory)
        memory = (memory + kinds).addcmul_(recalled, query[:, None]).tanh_()  # eq. 19
        for guide in self.guides:
            scores = (memory * torch.tanh(guide(state))[:, None]).sum(-1)
            weights = masked_softmax(scores, batch["filled"])  # eq. 20
            state = state + weighted(weights, memory)  # eq. 21 and 22
        return state

    def _project(self, batch: Batch, side: str) -> Tensor:
        """(posts, d): the sum over the channels that each post has."""
        total = as_compute(self.post.new_zeros(batch[f"{side} count"], self.post.shape[1]))
        for name, weights in zip(self.widths, self.post.split([*self.widths.values()]), strict=False):
            total = total + _rows(as_compute(batch[f"{side} {name}"]) @ weights, batch[f"{side} {name} rows"])
        return total


def _context(batch: Batch, features: Tensor, leading: int) -> Tensor:
    """(B, 2 * features): each list's highest and mean evidence, as a match says more where no other user has one."""
    lengths = batch["listed"][:, :leading].sum(1)
    pairs, starts = (batch["place"] < leading).nonzero()[:, 0], lengths.cumsum(0) - lengths
    pooled = [F.embedding_bag(pairs, features, starts, mode=mode) for mode in ("max", "mean")]
    return CONTEXT_SCALE * torch.cat(pooled, dim=1)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    # index_select is the faster on a CPU. On a GPU its gradient adds in any order, and in the table's own precision.
    return table.index_select(0, index) if table.is_cpu else F.embedding(index, table)
