"""LSTM+CNN, DAN and MLAN: other ways to read the query, with a learned vector for each user and no memories."""

import torch
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.paper.network import GuidedAttention, Memory, PostEncoder, Query, both_ways, evenly
from models.tensors import as_compute, weighted
from models.text.words import PAD
from models.training.loader import Batch

DAN_STEPS = 2


class QueryNetwork(nn.Module):
    """LSTM+CNN: the mean of the words and the mean of the regions."""

    def __init__(self, config: CamnConfig, words: int, channels: int, users: int) -> None:
        super().__init__()
        d, self.has_pictures = config.dimension, channels > 0
        self.encoder = PostEncoder(config, words, channels)
        self.users = nn.Embedding(users + 1, d, padding_idx=users)
        self.users.weight.data.mul_(0.1)
        self.joint = nn.Linear(2 * d if channels else d, d)
        self.head = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(3 * d, d), nn.ReLU(), nn.Linear(d, 1))
        self.add_parts(d, channels)

    @property
    def bias(self) -> Tensor:
        """Of the log-odds."""
        return self.head[-1].get_parameter("bias")

    def add_parts(self, d: int, channels: int) -> None:
        pass

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> Query:
        return Query(weighted(evenly(is_word), words), weighted(evenly(is_region), regions))

    def read(self, batch: Batch) -> Query:
        words, is_word = self.encoder.text(batch["words"]), batch["words"] != PAD
        if not self.has_pictures:
            return Query(weighted(evenly(is_word), words), None)
        return self.fuse(batch, words, is_word, *self.encoder.regions(batch))

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        parts = [part for part in self.read(batch)[:2] if part is not None]
        query = torch.tanh(self.joint(torch.cat(parts, dim=-1)))[batch["slot_queries"]]  # (S, Q, d)
        author, candidate = self.users(batch["slot_users"])[:, :, None].expand(-1, -1, query.shape[1], -1)
        return self.head(torch.cat([query * candidate, author * candidate, candidate], dim=-1)).squeeze(-1).float()


class DualAttention(QueryNetwork):
    """DAN (Nam et al.): one joint memory guides attention over words and regions, and takes in their product."""

    def add_parts(self, d: int, channels: int) -> None:
        self.steps = nn.ModuleList(GuidedAttention(d) for _ in range(2 * DAN_STEPS if channels else 0))

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> Query:
        text, picture = weighted(evenly(is_word), words), weighted(evenly(is_region), regions)
        memory = text * picture
        for step in range(DAN_STEPS):
            word_weights = self.steps[2 * step](words, memory, is_word)
            region_weights = self.steps[2 * step + 1](regions, memory, is_region)
            text, picture = weighted(word_weights, words), weighted(region_weights, regions)
            memory = memory + text * picture
        return Query(text + memory, picture + memory, word_weights, region_weights)


class MultiLevelAttention(QueryNetwork):
    """MLAN (Yu et al.): the text attends to concepts, and to regions that a GRU has put in context."""

    def add_parts(self, d: int, channels: int) -> None:
        if channels:
            self.relevance, self.concepts = nn.Linear(d, channels), nn.Linear(channels, d, bias=False)
            self.context = nn.GRU(d, d, batch_first=True, bidirectional=True)
            self.regions = GuidedAttention(d)

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> Query:
        text = weighted(evenly(is_word), words)
        detected = as_compute(batch["pictures"]).flatten(1, -2).mean(1)  # each channel stands for a concept
        concepts = torch.tanh(self.concepts(detected * torch.sigmoid(self.relevance(text))))
        regions = both_ways(self.context, regions)
        weights = self.regions(regions, text, is_region)
        return Query(text + concepts, text + weighted(weights, regions), None, weights)


NETWORKS = {"lstm-cnn": QueryNetwork, "dan": DualAttention, "mlan": MultiLevelAttention}
