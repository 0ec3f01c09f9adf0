"""LSTM+CNN, DAN and MLAN. They encode the query in other ways, and have a learned vector for each user but no memory.

Shapes: S slots, Q queries in a slot, d dimensions.
"""

import torch
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.paper.layers import GuidedAttention, PostEncoder, QueryVectors, bidirectional_states, masked_mean
from models.camn.paper.network import Memory
from models.tensors import as_compute, weighted
from models.text.words import PAD
from models.training.loader import Batch

DAN_STEPS = 2
USER_SCALE = 0.1  # of a user's vector at the start


class QueryNetwork(nn.Module):
    """LSTM+CNN, which encodes a query as the means of its words and of its regions. The others replace `fuse`."""

    def __init__(self, config: CamnConfig, word_count: int, channels: int, user_count: int) -> None:
        super().__init__()
        d = config.dimension
        self.has_pictures = channels > 0
        self.encoder = PostEncoder(config, word_count, channels)
        self.users = nn.Embedding(user_count + 1, d, padding_idx=user_count)
        self.users.weight.data.mul_(USER_SCALE)
        self.joint = nn.Linear(2 * d if self.has_pictures else d, d)
        self.head = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(3 * d, d), nn.ReLU(), nn.Linear(d, 1))
        if self.has_pictures:
            self.add_fusion_layers(d, channels)

    @property
    def bias(self) -> Tensor:
        """The bias of the log-odds."""
        return self.head[-1].get_parameter("bias")

    def add_fusion_layers(self, d: int, channels: int) -> None:
        """Create the layers that `fuse` needs. Taking means needs none."""

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> QueryVectors:
        return QueryVectors(masked_mean(words, is_word), masked_mean(regions, is_region))

    def encode_query(self, batch: Batch) -> QueryVectors:
        words = self.encoder.text(batch["words"])
        is_word = batch["words"] != PAD
        if not self.has_pictures:
            return QueryVectors(masked_mean(words, is_word), None)
        regions, is_region = self.encoder.regions(batch)
        return self.fuse(batch, words, is_word, regions, is_region)

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        """The log-odds of a mention, (S, Q). `memory` is not read."""
        vectors = self.encode_query(batch)
        parts = [vectors.text] if vectors.picture is None else [vectors.text, vectors.picture]
        query = torch.tanh(self.joint(torch.cat(parts, dim=-1)))[batch["slot_queries"]]  # (S, Q, d)
        users = self.users(batch["slot_users"])  # (2, S, d)
        author, candidate = users[:, :, None].expand(-1, -1, query.shape[1], -1)
        features = torch.cat([query * candidate, author * candidate, candidate], dim=-1)
        return self.head(features).squeeze(-1).float()


class DualAttention(QueryNetwork):
    """DAN (Nam et al.): one joint memory guides attention over words and regions, and takes in their product."""

    def add_fusion_layers(self, d: int, channels: int) -> None:
        self.steps = nn.ModuleList(GuidedAttention(d) for _ in range(2 * DAN_STEPS))  # for words, then for regions

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> QueryVectors:
        text = masked_mean(words, is_word)
        picture = masked_mean(regions, is_region)
        memory = text * picture
        for step in range(DAN_STEPS):
            word_weights = self.steps[2 * step](words, memory, is_word)
            region_weights = self.steps[2 * step + 1](regions, memory, is_region)
            text = weighted(word_weights, words)
            picture = weighted(region_weights, regions)
            memory = memory + text * picture
        return QueryVectors(text + memory, picture + memory, word_weights, region_weights)


class MultiLevelAttention(QueryNetwork):
    """MLAN (Yu et al.): the text attends to concepts, and to regions that a GRU has put in context."""

    def add_fusion_layers(self, d: int, channels: int) -> None:
        self.relevance = nn.Linear(d, channels)
        self.concepts = nn.Linear(channels, d, bias=False)
        self.context = nn.GRU(d, d, batch_first=True, bidirectional=True)
        self.regions = GuidedAttention(d)

    def fuse(self, batch: Batch, words: Tensor, is_word: Tensor, regions: Tensor, is_region: Tensor) -> QueryVectors:
        text = masked_mean(words, is_word)
        detected = as_compute(batch["pictures"]).flatten(1, -2).mean(1)  # each channel stands for a concept
        concepts = torch.tanh(self.concepts(detected * torch.sigmoid(self.relevance(text))))
        regions = bidirectional_states(self.context, regions)
        region_weights = self.regions(regions, text, is_region)
        return QueryVectors(text + concepts, text + weighted(region_weights, regions), None, region_weights)


NETWORKS = {"lstm-cnn": QueryNetwork, "dan": DualAttention, "mlan": MultiLevelAttention}
