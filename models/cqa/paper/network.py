"""The paper's networks: one for each main task, and one for the auxiliary matching tasks.

Shapes: B questions, T words, R regions, D dimension. `Inputs` says what a batch holds.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.cqa.config import IMAGE_TO_TEXTS, NETWORKS, CqaConfig
from models.cqa.labels import CATEGORIES, Labels
from models.cqa.paper.fusion import FUSIONS, Encoded, Fused, Sizes, StackedAttention, Transform, sum_product
from models.tensors import as_compute
from models.text.words import PAD
from models.training.loader import Batch

CANDIDATES = 5  # in a matching task
EXTRA_LAYER_SHARE = 0.75  # of D: two such layers give SAN about as many weights as the full model


class TextCnn(nn.Module):
    """The text CNN of Kim (2014). Without filters, it gives the mean of the word embeddings."""

    def __init__(self, vocabulary: int, embedding: int, filters: tuple[int, ...]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding, padding_idx=PAD)
        with torch.no_grad():
            self.embedding.weight *= 0.1  # so that a rare word is not mostly its random start
        # A convolution of width w, written as one matrix product over w words side by side.
        self.filters = nn.ModuleList(nn.Linear(width * embedding, count) for width, count in enumerate(filters, 1))
        self.size = sum(filters) or embedding

    def forward(self, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The text's vector (B, size), its phrases (B, T, size) and its words (B, T, embedding)."""
        words = self.embedding(numbers)
        is_word = (numbers != PAD)[..., None]
        if not self.filters:
            return words.sum(1) / is_word.sum(1), words, words
        _, length, size = words.shape
        padded = F.pad(words, (0, 0, 0, len(self.filters) - 1))
        windows = torch.cat([padded[:, shift : shift + length] for shift in range(len(self.filters))], 2)
        by_width = [layer(windows[..., : width * size]) for width, layer in enumerate(self.filters, 1)]
        phrases = F.relu(torch.cat(by_width, 2)) * is_word
        return phrases.max(1).values, phrases, words


class ExpertLayer(nn.Module):
    """F(v_IT)' M u_e for every expert e (section 5.3.2), plus a bias for each."""

    def __init__(self, joint: int, size: int, experts: int) -> None:
        super().__init__()
        self.question = Transform(joint, size)
        self.matching = nn.Linear(size, size, bias=False)
        self.experts = nn.Linear(size, experts)

    def forward(self, joint: Tensor) -> Tensor:
        return self.experts(self.matching(self.question(joint)))


class TaskOutput(NamedTuple):
    """A task network's logits, with the steps that led to them."""

    logits: Tensor  # (B, labels)
    fused: Fused
    encoded: Encoded


class TaskNetwork(nn.Module):
    """Scores one task's labels. `channels` is 0 when training had no pictures."""

    def __init__(self, config: CqaConfig, labels: Labels, vocabulary: int, channels: int) -> None:
        super().__init__()
        variant = NETWORKS[config.variant]
        self.size = round(variant.widening * config.dimension)
        filters = config.filters if variant.text == "cnn" else ()
        self.text = TextCnn(vocabulary, config.embedding, filters)
        self.text_transform = Transform(self.text.size, self.size)
        self.region_transform = Transform(channels, self.size) if channels else None
        self.reads_text = variant.text is not None
        attention = round(variant.widening * config.attention_dimension)
        self.fusion = FUSIONS[variant.fusion](Sizes(self.size, attention, config.embedding, self.text.size))
        self.dropout = nn.Dropout(config.dropout)
        self.matching_text: TextCnn | None = None

        layers: list[nn.Module] = []
        width = self.fusion.size
        extra_width = round(EXTRA_LAYER_SHARE * self.size)
        for _ in range(variant.extra_layers):
            layers.append(Transform(width, extra_width))
            width = extra_width
        if labels.task == CATEGORIES:
            layers.append(nn.Linear(width, len(labels)))
        else:
            layers.append(ExpertLayer(width, config.expert_dimension, len(labels)))
        self.head = nn.Sequential(*layers)

    def start_at_base_rates(self, truth: np.ndarray) -> None:
        """Set each label's bias to its log-odds among these (questions, labels).

        From a bias of zero, training spends the whole network on saying that most labels are rare.
        """
        last = self.head[-1]
        output = last.experts if isinstance(last, ExpertLayer) else last
        rates = (truth.sum(0) + 0.5) / (len(truth) + 1)  # never 0 or 1
        with torch.no_grad():
            output.get_parameter("bias").copy_(torch.from_numpy(rates).logit())

    def load_revision_1(self, weights: dict[str, Tensor]) -> None:
        """Load the weights of a run of release 0.1.0, whose experts had no bias, and score as it did."""
        if isinstance(self.fusion, StackedAttention):
            self.fusion.joins_query = False
        biases = {name: value for name, value in self.state_dict().items() if name.endswith("experts.bias")}
        self.load_state_dict({name: torch.zeros_like(value) for name, value in biases.items()} | weights)

    def add_matching_text(self, matching_text: TextCnn) -> None:
        """Begin stage 2: add the matching tasks' text CNN to this one, and freeze both."""
        self.matching_text = matching_text.requires_grad_(False)
        self.text.requires_grad_(False)
        # The layer that halves the concatenation first passes on the task's own half, which keeps what stage 1 learned.
        self.halve = nn.Linear(2 * self.text.size, self.text.size, bias=False)
        nn.init.eye_(self.halve.weight)

    def forward(self, batch: Batch) -> TaskOutput:
        text, phrases, words = self.text(batch["words"])
        if self.matching_text is not None:
            matching_text, _, _ = self.matching_text(batch["words"])
            text = self.halve(torch.cat([text, matching_text], 1))
        text = self.text_transform(self.dropout(text))
        has_picture = batch["has_picture"] & (self.region_transform is not None)
        if self.region_transform is not None and "regions" in batch:
            # Only real pictures are transformed, so that missing ones stay out of the batch norm.
            pictures = self.region_transform(as_compute(batch["regions"]))
            zeros = pictures.new_zeros(len(text), *pictures.shape[1:])
            regions = zeros.index_copy(0, batch["picture_rows"], pictures)
        else:
            regions = text.new_zeros(len(text), 1, self.size)
        encoded = Encoded(text, regions, has_picture, words, phrases, batch["words"] != PAD)
        fused = self.fusion(encoded)
        return TaskOutput(self.head(self.dropout(fused.joint)).float(), fused, encoded)


class MatchingNetwork(nn.Module):
    """Picks a picture's text, or a text's picture, among five (section 5.3.3). Every question has a picture."""

    def __init__(self, config: CqaConfig, vocabulary: int, channels: int) -> None:
        super().__init__()
        self.directions = NETWORKS[config.variant].matching
        self.text = TextCnn(vocabulary, config.embedding, config.filters)
        self.text_transform = Transform(self.text.size, config.dimension)
        self.region_transform = Transform(channels, config.dimension)
        self.dropout = nn.Dropout(config.dropout)
        hidden = config.matching_dimension
        self.score = nn.Sequential(nn.Linear(2 * config.dimension, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Logits (directions, B, candidates). The first candidate is the true one."""
        text, _, _ = self.text(batch["words"])
        text = self.text_transform(self.dropout(text))
        image = self.region_transform(as_compute(batch["regions"])).mean(1)
        # The batch is shuffled, so a question's neighbours are random negatives that cost no further encoding.
        rows = torch.arange(len(text), device=text.device)
        candidates = (rows[:, None] + rows[:CANDIDATES]) % len(text)
        pairs = []
        for direction in self.directions:
            if direction == IMAGE_TO_TEXTS:
                pairs.append(sum_product(text[candidates], image[:, None]))
            else:
                pairs.append(sum_product(text[:, None], image[candidates]))
        return self.score(torch.stack(pairs))[..., 0].float()
