"""The paper's network, with each user's memory keys computed once however many pairs read them.

A slot is one (author, candidate) with up to Q of the author's queries. The two sides of every slot,
author and candidate, go through each hop together. Shapes:
B queries, U users, S slots, Q queries in a slot, N posts in a memory, T words, M regions, d dimensions.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.tensors import as_compute, masked_softmax, weighted
from models.text.words import PAD
from models.training.loader import Batch

Memory = dict[str, Tensor]  # every tensor has one row per user
WORD_SCALE = 0.1  # of a word vector at the start, so that a rare word is not mostly its random values
OUTPUT_WORD_SCALE = 2.0  # in B, whose means are all that tells users apart at the start


class Query(NamedTuple):
    """A post's text and picture as vectors, with the attention that gave them."""

    text: Tensor  # (B, d)
    picture: Tensor | None  # (B, d)
    word_weights: Tensor | None = None
    region_weights: Tensor | None = None


def evenly(mask: Tensor) -> Tensor:
    return mask / mask.sum(-1, keepdim=True).clamp_min(1)


def both_ways(rnn: nn.RNNBase, inputs: Tensor) -> Tensor:
    """The sum of a bidirectional network's two states at each step."""
    # Under autocast cuDNN may choose float16, where small gradients vanish.
    with torch.autocast("cuda", enabled=False):
        forward, backward = rnn(inputs.float())[0].chunk(2, dim=-1)
    return forward + backward


def word_table(words: int, d: int, scale: float = WORD_SCALE) -> nn.Embedding:
    table = nn.Embedding(words, d, padding_idx=PAD)
    table.weight.data.mul_(scale)
    return table


class GuidedAttention(nn.Module):
    """The score w . (tanh(W item) * tanh(W' guide)) of eq. 4-5, 7-8, 10-11, 13-14 and 19-20.

    It is one dot product of a key, which does not depend on the guide, with a probe, which does not on the item.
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
        return masked_softmax((self.keys(items) @ self.probe(guide)[..., None]).squeeze(-1), mask)

    def over_posts(self, posts: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        """(2, S, N, Q, d), (S, Q, d) and (2, S, N, Q) give the weighted sum over N, (2, S, Q, d)."""
        scores = (self.keys(posts) * self.probe(guide)[:, None]).sum(-1, dtype=posts.dtype)
        return (masked_softmax(scores, mask, dim=2)[..., None] * posts).sum(2, dtype=posts.dtype)


class PostEncoder(nn.Module):
    """Section 3.1: a post's words through a bidirectional LSTM, and its regions through one layer."""

    def __init__(self, config: CamnConfig, words: int, channels: int) -> None:
        super().__init__()
        d = config.dimension
        self.embedding = word_table(words, d)
        self.lstm = nn.LSTM(d, d, batch_first=True, bidirectional=True)
        self.project = nn.Linear(channels, d) if channels else None
        self.dropout = nn.Dropout(config.dropout)

    def text(self, words: Tensor) -> Tensor:
        return both_ways(self.lstm, self.dropout(self.embedding(words)))  # eq. 1 to 3

    def regions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, M, d), and a mask (B, M) that is false for a post without a picture."""
        assert self.project
        regions = torch.tanh(self.project(as_compute(batch["pictures"]).flatten(1, -2)))
        return regions, batch["pictured"][:, None].expand(regions.shape[:2])


class Hop(nn.Module):
    """The weights of one layer of cross-attention."""

    def __init__(self, d: int, length: int, pictures: bool) -> None:
        super().__init__()
        self.word_mix = nn.Parameter(torch.eye(length))  # W_z of eq. 17
        self.tweets = GuidedAttention(d)
        if pictures:
            self.regions = GuidedAttention(d)
            self.images = GuidedAttention(d)


class CamnNetwork(nn.Module):
    """Equations 1 to 28."""

    def __init__(self, config: CamnConfig, words: int, channels: int) -> None:
        """`channels` is the width of a region's features, or 0 for text alone."""
        super().__init__()
        d, self.variant, self.has_pictures = config.dimension, config.variant, channels > 0
        self.encoder = PostEncoder(config, words, channels)
        self.input_memory = word_table(words, d)  # A
        self.output_memory = word_table(words, d, OUTPUT_WORD_SCALE)  # B
        self.hops = [Hop(d, config.words, self.has_pictures) for _ in range(config.hops)]
        self.layers = nn.ModuleList(self.hops)
        if self.has_pictures:
            self.text_guides_image, self.image_guides_text = GuidedAttention(d), GuidedAttention(d)
            self.region_memory = nn.Linear(channels, d, bias=False)
            self.density = nn.Parameter(torch.randn(2, d, d) / d)  # W_a and W_c, transposed
        # The tanh factors of eq. 24 and 25 for an author and a candidate without pictures. They keep the two apart.
        self.text_gates = nn.Parameter(torch.randn(2, d))
        self.dropout = nn.Dropout(config.dropout)
        self.hidden, self.classes = nn.Linear(d, d), nn.Linear(d, 2, bias=False)
        self.bias = nn.Parameter(torch.zeros(1))  # of the log-odds: the same for every pair, so it ranks nothing

    def release_weights(self) -> dict[str, Tensor]:
        """For the weights that runs of release 0.1.0 lack, the values with which they score as they did."""
        return {"text_gates": torch.ones_like(self.text_gates), "bias": torch.zeros_like(self.bias)}

    def read(self, batch: Batch) -> Query:
        """The query's co-attention."""
        words, is_word = self.encoder.text(batch["words"]), batch["words"] != PAD
        mean = weighted(evenly(is_word), words)
        if not self.has_pictures:
            return Query(mean, None)
        regions, is_region = self.encoder.regions(batch)
        region_weights = word_weights = None
        if self.variant != "ita":
            region_weights = self.text_guides_image(regions, mean, is_region)  # eq. 4 and 5
        picture = weighted(evenly(is_region) if region_weights is None else region_weights, regions)  # eq. 6
        if self.variant == "tva":
            return Query(mean, picture, None, region_weights)
        word_weights = self.image_guides_text(words, picture, is_word)  # eq. 7 and 8
        return Query(weighted(word_weights, words), picture, word_weights, region_weights)  # eq. 9

    def remember(self, words: Tensor, pictures: Tensor | None) -> Memory:
        """All that depends on a user's history alone, from words (U, N, T) and pictures (U, N, ..., channels)."""
        memory = {
            "is_word": words != PAD,
            "inputs": as_compute(self.input_memory(words)),
            "outputs": as_compute(self.output_memory(words)),
        }
        if pictures is not None:
            regions = memory["regions"] = self.region_memory(as_compute(pictures).flatten(2, -2))  # (U, N, M, d)
            memory |= {f"keys{k}": hop.regions.keys(regions) for k, hop in enumerate(self.hops)}
        return memory

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        """The log-odds of a mention, (S, Q). batch["readers"] is each slot's two rows of the memory."""

        def sides(name: str) -> Tensor:
            return memory[name].index_select(0, batch["readers"].flatten()).unflatten(0, (2, -1))

        query = self.read(batch)
        u = q = as_compute(query.text)[batch["slot_queries"]]  # (S, Q, d)
        inputs, outputs, is_word = sides("inputs"), sides("outputs"), sides("is_word")[:, :, :, None]
        readable = batch["readable"]  # (2, S, N, Q): false for an empty place, and for the query's own post
        if query.picture is not None:
            v, regions = as_compute(query.picture)[batch["slot_queries"]], sides("regions")
            viewable = readable & batch["memory_pictured"][..., None]
            blank = ~viewable.any(2)[..., None]
            q = u + v  # q^0, which the paper leaves open
        gates = text_gates = as_compute(self.text_gates)[:, None, None]
        for k, hop in enumerate(self.hops):
            matches = _match(inputs, u)  # eq. 16, (2, S, N, Q, T)
            posts = masked_softmax(F.linear(matches, hop.word_mix), is_word) @ outputs  # eq. 17 and 18
            texts = hop.tweets.over_posts(posts, u, readable)  # eq. 19 to 21
            if query.picture is not None:
                scores = _match(sides(f"keys{k}"), hop.regions.probe(v))  # eq. 10
                images = scores.softmax(-1, dtype=scores.dtype) @ regions  # eq. 11 and 12
                seen = hop.images.over_posts(images, v, viewable)  # eq. 13 to 15
                gates = torch.where(blank, text_gates, torch.tanh(seen.flatten(1, 2) @ self.density).view_as(seen))
                v = v + seen.sum(0, dtype=v.dtype)  # eq. 23
            u = u + texts.sum(0, dtype=u.dtype)  # eq. 22
            q = q + (texts * gates).sum(0, dtype=q.dtype)  # eq. 24 to 26
        classes = self.classes(torch.relu(self.hidden(self.dropout(q)))).float()  # eq. 27
        return classes[..., 1] - classes[..., 0] + self.bias  # eq. 28


def _match(keys: Tensor, probes: Tensor) -> Tensor:
    """Dot products of (2, S, N, n, d) with (S, Q, d), as (2, S, N, Q, n)."""
    return (keys.flatten(2, 3) @ probes.mT).unflatten(2, keys.shape[2:4]).mT
