"""The ways to combine a question's text and picture into one joint embedding.

Shapes: B questions, T words, R regions, D dimension.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.tensors import weighted

MCB_WIDENING = 8  # MCB's sketch has this many times D values
CO_ATTENTION_LEVELS = 3  # words, phrases and the question
TEXT, IMAGE = 0, 1  # the rows of MCB's buckets and signs


@dataclass
class Sizes:
    """The widths that a fusion is built for."""

    dimension: int  # D
    attention: int  # of an attention layer
    embedding: int  # of a word
    phrase: int  # the text CNN's filters


@dataclass
class Encoded:
    """The encoded text and picture of a batch of questions, which is the input of every fusion."""

    text: Tensor  # v_T (B, D)
    regions: Tensor  # v_i (B, R, D), zeros without a picture
    has_picture: Tensor  # (B,)
    words: Tensor  # (B, T, embedding)
    phrases: Tensor  # (B, T, phrase)
    is_word: Tensor  # (B, T), false for padding

    @property
    def image(self) -> Tensor:
        return self.regions.mean(1)  # v_I


class Fused(NamedTuple):
    """The output of a fusion. Not every fusion has a picture weight or attends to regions."""

    joint: Tensor  # v_IT (B, the fusion's `size`)
    picture_weight: Tensor | None = None  # (B,)
    regions: Tensor | None = None  # attention (B, R)


class Transform(nn.Module):
    """F(x) = tanh(BatchNorm(W x + b)), over the last axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x)
        return torch.tanh(self.norm(x.flatten(0, -2))).view_as(x)


def sum_product(text: Tensor, image: Tensor) -> Tensor:
    return torch.cat([text + image, text * image], -1)  # eq. 5


class Attention(nn.Module):
    """Additive attention of one query over a question's regions or words."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.items = nn.Linear(sizes.dimension, sizes.attention, bias=False)
        self.query = nn.Linear(sizes.dimension, sizes.attention)
        self.norm = nn.BatchNorm1d(sizes.attention)
        self.score = nn.Linear(sizes.attention, 1)

    def forward(self, items: Tensor, query: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Weights (B, items) that sum to 1."""
        hidden = self.items(items) + self.query(query)[:, None]
        hidden = torch.tanh(self.norm(hidden.flatten(0, 1))).view_as(hidden)  # eq. 6
        scores = self.score(hidden)[..., 0].float()
        if allowed is not None:
            scores = scores.masked_fill(~allowed, -torch.inf)
        return scores.softmax(1)  # eq. 7


class Fusion(nn.Module):
    """The base class of the modules that turn Encoded into Fused."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size  # of the joint embedding


class Plain(Fusion):
    """A fusion that has no weights to learn."""

    def __init__(self, size: int, combine: Callable[[Encoded], Tensor]) -> None:
        super().__init__(size)
        self.combine = combine

    def forward(self, x: Encoded) -> Fused:
        return Fused(self.combine(x))


class GlobalWeight(Fusion):
    """The image weight without attention (section 4.1.1)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(2 * sizes.dimension)
        self.hidden = nn.Linear(2 * sizes.dimension, sizes.attention)
        self.score = nn.Linear(sizes.attention, 1)
        self.fall_back = Transform(sizes.dimension, sizes.dimension)

    def forward(self, x: Encoded) -> Fused:
        image = x.image
        hidden = torch.tanh(self.hidden(torch.cat([image, x.text], 1)))  # eq. 1
        weight = torch.sigmoid(self.score(hidden)) * x.has_picture[:, None]  # eq. 2
        mixed = weight * image + (1 - weight) * self.fall_back(x.text)  # eq. 3, 4
        return Fused(sum_product(x.text, mixed), weight[:, 0])


class WeightedAttention(Fusion):
    """The image weight with attention (section 4.1.2): the fall-back competes as one more region."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(2 * sizes.dimension)
        self.attention = Attention(sizes)
        self.fall_back = Transform(sizes.dimension, sizes.dimension)

    def forward(self, x: Encoded) -> Fused:
        items = torch.cat([x.regions, self.fall_back(x.text)[:, None]], 1)  # eq. 9
        regions_allowed = x.has_picture[:, None].expand(-1, x.regions.shape[1])
        allowed = F.pad(regions_allowed, (0, 1), value=True)  # the fall-back always is
        weights = self.attention(items, x.text, allowed)
        joint = sum_product(x.text, weighted(weights, items))
        return Fused(joint, picture_weight=1 - weights[:, -1], regions=weights[:, :-1])


class StackedAttention(Fusion):
    """SAN (Yang et al., 2016): each layer's query is the text plus the results of the layers before it.

    The joint embedding combines the last layer's query with that layer's result.
    """

    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__(2 * sizes.dimension)
        self.layers = nn.ModuleList(Attention(sizes) for _ in range(layers))
        self.joins_query = True  # false in runs of release 0.1.0, which were trained to join the text

    def forward(self, x: Encoded) -> Fused:
        query = x.text
        attended = torch.zeros_like(x.text)
        for layer in self.layers:
            query = query + attended
            weights = layer(x.regions, query)
            attended = weighted(weights, x.regions)  # eq. 8
        return Fused(sum_product(query if self.joins_query else x.text, attended), regions=weights)


class CoAttention(Fusion):
    """Alternating co-attention at the word, phrase and question levels (Lu et al., 2016)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes.dimension)
        size = sizes.dimension
        self.word = nn.Linear(sizes.embedding, size)
        self.phrase = nn.Linear(sizes.phrase, size)
        self.question = nn.LSTM(size, size, batch_first=True)
        # Each level attends three times: to the text alone, to the regions, and to the text again.
        levels = range(CO_ATTENTION_LEVELS)
        self.first = nn.ModuleList(Attention(sizes) for _ in levels)
        self.second = nn.ModuleList(Attention(sizes) for _ in levels)
        self.third = nn.ModuleList(Attention(sizes) for _ in levels)
        self.merge = nn.ModuleList(Transform(2 * size, size) for _ in levels)

    def forward(self, x: Encoded) -> Fused:
        phrases = torch.tanh(self.phrase(x.phrases))
        with torch.autocast(phrases.device.type, enabled=False):  # not every backend has a bfloat16 LSTM
            question, _ = self.question(phrases.float())
        joint = x.text
        levels = (torch.tanh(self.word(x.words)), phrases, question)
        layers = zip(levels, self.first, self.second, self.third, self.merge, strict=True)
        for items, first, second, third, merge in layers:
            summary = weighted(first(items, torch.zeros_like(x.text), x.is_word), items)
            weights = second(x.regions, summary)
            image = weighted(weights, x.regions)
            text = weighted(third(items, image, x.is_word), items)
            joint = merge(torch.cat([text + image, joint], 1))
        return Fused(joint, regions=weights)


class CompactBilinear(Fusion):
    """MCB (Fukui et al., 2016): a count sketch of the outer product, by way of the FFT."""

    buckets: Tensor
    signs: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(MCB_WIDENING * sizes.dimension)
        self.register_buffer("buckets", torch.randint(self.size, (2, sizes.dimension)))
        self.register_buffer("signs", 2.0 * torch.randint(2, (2, sizes.dimension)) - 1)

    def forward(self, x: Encoded) -> Fused:
        # A product with zeros would erase the text, so ones stand in for a missing picture.
        image = torch.where(x.has_picture[:, None], x.image, 1.0)
        product = torch.fft.irfft(self._spectrum(x.text, TEXT) * self._spectrum(image, IMAGE), self.size)
        rooted = product * (product.abs() + 1e-3).rsqrt()  # the signed square root, with a finite slope at 0
        return Fused(F.normalize(rooted) * self.size**0.5)

    def _spectrum(self, vectors: Tensor, side: int) -> Tensor:
        signed = vectors.float() * self.signs[side]
        sketch = signed.new_zeros(len(vectors), self.size).index_add(1, self.buckets[side], signed)
        return torch.fft.rfft(sketch)


FUSIONS: dict[str, Callable[[Sizes], Fusion]] = {
    "text": lambda sizes: Plain(sizes.dimension, lambda x: x.text),
    "image": lambda sizes: Plain(sizes.dimension, lambda x: x.image),
    "concat": lambda sizes: Plain(2 * sizes.dimension, lambda x: torch.cat([x.text, x.image], 1)),
    "sum-product": lambda sizes: Plain(2 * sizes.dimension, lambda x: sum_product(x.text, x.image)),
    "san-1": lambda sizes: StackedAttention(sizes, 1),
    "san-2": lambda sizes: StackedAttention(sizes, 2),
    "co-attention": CoAttention,
    "mcb": CompactBilinear,
    "global-weight": GlobalWeight,
    "weighted-attention": WeightedAttention,
}
