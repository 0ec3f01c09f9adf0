"""The layers that the paper's network and its neural comparisons share.

Shapes: B queries, S slots, Q queries in a slot, N posts in a memory, M regions, d dimensions.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.tensors import as_compute, masked_softmax, weighted
from models.text.words import PAD
from models.training.loader import Batch

WORD_SCALE = 0.1  # of a word vector at the start, so that a rare word is not mostly its random values


class QueryVectors(NamedTuple):
    """Posts' texts and pictures as vectors, with the attention weights that gave them."""

    text: Tensor  # (B, d)
    picture: Tensor | None  # (B, d)
    word_weights: Tensor | None = None
    region_weights: Tensor | None = None


def masked_mean(items: Tensor, mask: Tensor) -> Tensor:
    """(B, n, d) and (B, n) give the mean of the marked items, (B, d)."""
    return weighted(mask / mask.sum(-1, keepdim=True).clamp_min(1), items)


def bidirectional_states(rnn: nn.RNNBase, inputs: Tensor) -> Tensor:
    """The sum of a bidirectional network's two states at each step."""
    # Under autocast cuDNN may choose float16, where small gradients vanish.
    with torch.autocast("cuda", enabled=False):
        states, _ = rnn(inputs.float())
    forward, backward = states.chunk(2, dim=-1)
    return forward + backward


def word_embedding(word_count: int, d: int, scale: float = WORD_SCALE) -> nn.Embedding:
    embedding = nn.Embedding(word_count, d, padding_idx=PAD)
    embedding.weight.data.mul_(scale)
    return embedding


class GuidedAttention(nn.Module):
    """Attention with the score w . (tanh(W item) * tanh(W' guide)) of eq. 4-5, 7-8, 10-11, 13-14 and 19-20.

    The score is the dot product of a key, which depends only on the item, and a probe, which depends only on the guide.
    """

    def __init__(self, d: int) -> None:
        super().__init__()
        self.item = nn.Linear(d, d, bias=False)
        self.guide = nn.Linear(d, d, bias=False)
        self.weight = nn.Parameter(torch.randn(d) / d**0.5)

    def keys(self, items: Tensor) -> Tensor:
        return torch.tanh(self.item(items))

    def probe(self, guide: Tensor) -> Tensor:
        probe = torch.tanh(self.guide(guide))
        return probe * self.weight.to(probe.dtype)

    def forward(self, items: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        """(B, n, d), (B, d) and (B, n) give weights (B, n)."""
        scores = self.keys(items) @ self.probe(guide)[..., None]
        return masked_softmax(scores.squeeze(-1), mask)

    def over_posts(self, posts: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        """(2, S, N, Q, d), (S, Q, d) and (2, S, N, Q) give the weighted sum over N, (2, S, Q, d)."""
        scores = (self.keys(posts) * self.probe(guide)[:, None]).sum(-1, dtype=posts.dtype)
        weights = masked_softmax(scores, mask, dim=2)
        return (weights[..., None] * posts).sum(2, dtype=posts.dtype)


class PostEncoder(nn.Module):
    """Section 3.1: passes a post's words through a bidirectional LSTM, and its regions through one layer."""

    def __init__(self, config: CamnConfig, word_count: int, channels: int) -> None:
        super().__init__()
        d = config.dimension
        self.embedding = word_embedding(word_count, d)
        self.lstm = nn.LSTM(d, d, batch_first=True, bidirectional=True)
        self.project = nn.Linear(channels, d) if channels else None
        self.dropout = nn.Dropout(config.dropout)

    def text(self, words: Tensor) -> Tensor:
        return bidirectional_states(self.lstm, self.dropout(self.embedding(words)))  # eq. 1 to 3

    def regions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, M, d), and a mask (B, M) that is false for a post without a picture."""
        assert self.project
        features = as_compute(batch["pictures"]).flatten(1, -2)
        regions = torch.tanh(self.project(features))
        return regions, batch["has_picture"][:, None].expand(regions.shape[:2])
