"""The paper's network. Each user's memory is encoded once, however many pairs read it.

A slot is one (author, candidate) with up to Q of the author's queries. The two sides of every slot,
author and candidate, go through each hop together. Shapes:
B queries, U users, S slots, Q queries in a slot, N posts in a memory, T words, M regions, d dimensions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.camn.config import CamnConfig
from models.camn.paper.layers import GuidedAttention, PostEncoder, QueryVectors, masked_mean, word_embedding
from models.tensors import as_compute, masked_softmax, weighted
from models.text.words import PAD
from models.training.loader import Batch

Memory = dict[str, Tensor]  # every tensor has one row per user
OUTPUT_WORD_SCALE = 2.0  # in B, whose means are all that tells users apart at the start


class Hop(nn.Module):
    """One layer of cross-attention over the memories. Its results are (2, S, Q, d)."""

    def __init__(self, d: int, length: int, has_pictures: bool) -> None:
        super().__init__()
        self.word_mix = nn.Parameter(torch.eye(length))  # W_z of eq. 17
        self.tweets = GuidedAttention(d)
        if has_pictures:
            self.regions = GuidedAttention(d)
            self.images = GuidedAttention(d)

    def read_texts(self, u: Tensor, inputs: Tensor, outputs: Tensor, is_word: Tensor, is_readable: Tensor) -> Tensor:
        matches = _dot_products(inputs, u)  # eq. 16, (2, S, N, Q, T)
        posts = masked_softmax(F.linear(matches, self.word_mix), is_word) @ outputs  # eq. 17 and 18
        return self.tweets.over_posts(posts, u, is_readable)  # eq. 19 to 21

    def read_pictures(self, v: Tensor, keys: Tensor, regions: Tensor, is_viewable: Tensor) -> Tensor:
        scores = _dot_products(keys, self.regions.probe(v))  # eq. 10
        images = scores.softmax(-1, dtype=scores.dtype) @ regions  # eq. 11 and 12
        return self.images.over_posts(images, v, is_viewable)  # eq. 13 to 15


class CamnNetwork(nn.Module):
    """The cross-attention memory network of equations 1 to 28."""

    def __init__(self, config: CamnConfig, word_count: int, channels: int) -> None:
        """`channels` is the width of a region's features, or 0 for text alone."""
        super().__init__()
        d = config.dimension
        self.variant = config.variant
        self.has_pictures = channels > 0
        self.encoder = PostEncoder(config, word_count, channels)
        self.input_memory = word_embedding(word_count, d)  # A
        self.output_memory = word_embedding(word_count, d, OUTPUT_WORD_SCALE)  # B
        self.hops = [Hop(d, config.words, self.has_pictures) for _ in range(config.hops)]
        self.layers = nn.ModuleList(self.hops)  # registers the hops' weights
        if self.has_pictures:
            self.text_guides_image = GuidedAttention(d)
            self.image_guides_text = GuidedAttention(d)
            self.region_memory = nn.Linear(channels, d, bias=False)
            self.density = nn.Parameter(torch.randn(2, d, d) / d)  # W_a and W_c, transposed
        # The tanh factors of eq. 24 and 25 for an author and a candidate without pictures. They keep the two apart.
        self.text_gates = nn.Parameter(torch.randn(2, d))
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = nn.Linear(d, d)
        self.classes = nn.Linear(d, 2, bias=False)
        self.bias = nn.Parameter(torch.zeros(1))  # of the log-odds: the same for every pair, so it ranks nothing

    def format_1_defaults(self) -> dict[str, Tensor]:
        """Values for the weights that a run of format 1 lacks. With them, it scores as it always did."""
        return {"text_gates": torch.ones_like(self.text_gates), "bias": torch.zeros_like(self.bias)}

    def encode_query(self, batch: Batch) -> QueryVectors:
        """The queries' vectors, from the co-attention of their words and regions."""
        words = self.encoder.text(batch["words"])
        is_word = batch["words"] != PAD
        mean_text = masked_mean(words, is_word)
        if not self.has_pictures:
            return QueryVectors(mean_text, None)

        regions, is_region = self.encoder.regions(batch)
        if self.variant == "ita":
            region_weights = None
            picture = masked_mean(regions, is_region)
        else:
            region_weights = self.text_guides_image(regions, mean_text, is_region)  # eq. 4 and 5
            picture = weighted(region_weights, regions)  # eq. 6
        if self.variant == "tva":
            return QueryVectors(mean_text, picture, None, region_weights)

        word_weights = self.image_guides_text(words, picture, is_word)  # eq. 7 and 8
        return QueryVectors(weighted(word_weights, words), picture, word_weights, region_weights)  # eq. 9

    def encode_memories(self, words: Tensor, pictures: Tensor | None) -> Memory:
        """All that depends on a user's memory alone, from words (U, N, T) and pictures (U, N, ..., channels)."""
        memory = {
            "is_word": words != PAD,
            "inputs": as_compute(self.input_memory(words)),
            "outputs": as_compute(self.output_memory(words)),
        }
        if pictures is not None:
            regions = self.region_memory(as_compute(pictures).flatten(2, -2))  # (U, N, M, d)
            memory["regions"] = regions
            for number, hop in enumerate(self.hops):
                memory[f"keys{number}"] = hop.regions.keys(regions)
        return memory

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        """The log-odds of a mention, (S, Q). batch["memory_rows"] has each slot's two rows of `memory`."""

        def both_sides(name: str) -> Tensor:
            return memory[name].index_select(0, batch["memory_rows"].flatten()).unflatten(0, (2, -1))

        query = self.encode_query(batch)
        u = as_compute(query.text)[batch["slot_queries"]]  # (S, Q, d)
        q = u
        inputs = both_sides("inputs")
        outputs = both_sides("outputs")
        is_word = both_sides("is_word")[:, :, :, None]
        is_readable = batch["is_readable"]  # (2, S, N, Q): false for an empty place, and for the query's own post
        if query.picture is not None:
            v = as_compute(query.picture)[batch["slot_queries"]]
            regions = both_sides("regions")
            is_viewable = is_readable & batch["memory_has_picture"][..., None]
            has_no_pictures = ~is_viewable.any(2)[..., None]
            q = u + v  # q^0, which the paper leaves open
        text_gates = as_compute(self.text_gates)[:, None, None]

        for number, hop in enumerate(self.hops):
            texts = hop.read_texts(u, inputs, outputs, is_word, is_readable)
            gates = text_gates
            if query.picture is not None:
                pictures = hop.read_pictures(v, both_sides(f"keys{number}"), regions, is_viewable)
                picture_gates = torch.tanh(pictures.flatten(1, 2) @ self.density).view_as(pictures)
                gates = torch.where(has_no_pictures, text_gates, picture_gates)
                v = v + pictures.sum(0, dtype=v.dtype)  # eq. 23
            u = u + texts.sum(0, dtype=u.dtype)  # eq. 22
            q = q + (texts * gates).sum(0, dtype=q.dtype)  # eq. 24 to 26
        classes = self.classes(torch.relu(self.hidden(self.dropout(q)))).float()  # eq. 27
        return classes[..., 1] - classes[..., 0] + self.bias  # eq. 28


def _dot_products(keys: Tensor, probes: Tensor) -> Tensor:
    """(2, S, N, n, d) and (S, Q, d) give (2, S, N, Q, n)."""
    products = keys.flatten(2, 3) @ probes.mT
    return products.unflatten(2, keys.shape[2:4]).mT
