"""The default model: six linear heads over frozen embeddings of the post, the possessee, the picture and its tags.

Shapes: N pairs, F features.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.devices import one_thread
from models.possession.finder import FIRST_PERSON
from models.possession.labels import TASKS, UNLABELLED, Labels, Scores
from models.possession.pairs import Context, LabelledPairs, Pairs
from models.possession.scorer import Scorer, State
from models.possession.tokens import normalise, tokenize
from models.training.loader import Batch, shuffled
from models.training.loop import MIN_STEPS, Trainer
from stores.manifest import EMBEDDING as SIGLIP

HEAD_WIDTHS = [len(labels) for labels in TASKS.values()]  # one linear layer holds the six heads side by side
# A saved run has these two weights in its `scale`, and keeps its own cue reach.
CUES_WEIGHT = 0.3
TAG_MATCH_SHARE = 0.6  # of the tags' weight
CUE_REACH = 300  # characters on either side of the possessee
FORMAT_1_CUE_REACH = 300
CUE_WORDS = 3  # how many words before the possessee are read
LEAST_SPREAD = 1e-2


class FeatureBlock(NamedTuple):
    """Holds one kind of feature for all pairs, such as the embedding of the post."""

    values: np.ndarray  # (N, width)
    is_present: np.ndarray  # (N,); false for a pair that has no picture to take them from
    weight: float

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract and multiply by, so that the block's total spread is its weight, whatever its width."""
        present = self.values[self.is_present] if self.is_present.any() else np.zeros_like(self.values)
        spread = float(np.sqrt(present.var(0, dtype=np.float64).sum()))
        # A block that never varies is dropped: scaling it up would only magnify rounding.
        scale = self.weight / spread if spread > LEAST_SPREAD else 0
        return present.mean(0), np.full(self.values.shape[1], scale, np.float32)


class ProbeScorer(Scorer):
    """Standardises the frozen features, and fits the linear heads with an L2 penalty."""

    network: nn.Linear
    centre: Tensor  # (F,)
    scale: Tensor  # (F,)
    siglip_width: int  # 0 when it is not read
    cue_reach: int

    def fit(self, train: LabelledPairs, validation: LabelledPairs | None, trainer: Trainer) -> None:
        """The loss is convex and penalised, so it is run to its optimum with no early stopping."""
        self.choose_inputs(train.pairs.table)
        self.cue_reach = CUE_REACH
        wants_siglip = self.reads_tags and self.config.siglip_weight and self.picture != SIGLIP  # not twice
        reads_siglip = wants_siglip and SIGLIP in self.resources.pictures.recipes
        self.siglip_width = self.resources.pictures.width(SIGLIP) if reads_siglip else 0

        blocks = self._feature_blocks(train.pairs)
        centres, scales = zip(*[block.centre_and_scale() for block in blocks], strict=True)
        self.centre = torch.from_numpy(np.hstack(centres))
        self.scale = torch.from_numpy(np.hstack(scales))
        self.network = self._fit_heads(self._standardised(blocks), train.labels, trainer)

    def _fit_heads(self, features: Tensor, labels: Labels, trainer: Trainer) -> nn.Linear:
        device = self.resources.device
        pair_count, width = features.shape
        features = features.to(device)
        truth = torch.from_numpy(np.stack([labels[task] for task in TASKS], axis=1)).to(device)  # (N, tasks)
        weights = [torch.tensor(self.label_weights(labels, task), dtype=torch.float32, device=device) for task in TASKS]
        heads = nn.Linear(width, sum(HEAD_WIDTHS))
        nn.init.zeros_(heads.weight)
        nn.init.zeros_(heads.bias)
        steps = max(1, pair_count // self.config.batch_size)

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            """The short last batch is left out, as its noise would keep the heads from settling."""
            return ({"rows": rows} for rows in shuffled(pair_count, self.config.batch_size, rng)[:steps])

        def loss(batch: Batch) -> Tensor:
            rows = batch["rows"] if len(batch["rows"]) < pair_count else slice(None)  # all rows need no copy
            logits_by_task = heads(features[rows]).split(HEAD_WIDTHS, dim=1)
            truth_by_task = truth[rows].unbind(dim=1)
            total = self.config.l2 / 2 * heads.weight.square().sum() / pair_count
            for logits, target, weight in zip(logits_by_task, truth_by_task, weights, strict=True):
                summed = F.cross_entropy(logits, target, weight, ignore_index=UNLABELLED, reduction="sum")
                total = total + summed / len(target)
            return total

        with one_thread():
            trainer.fit("heads", heads, batches, loss, steps=steps, least_steps=MIN_STEPS)
        return heads.cpu()

    def logits(self, pairs: Pairs) -> Scores:
        with torch.no_grad():
            features = self._standardised(self._feature_blocks(pairs))
            logits_by_task = self.network(features).split(HEAD_WIDTHS, dim=1)
        return {task: logits.numpy() for task, logits in zip(TASKS, logits_by_task, strict=True)}

    def state(self) -> State:
        tensors = {"centre": self.centre, "scale": self.scale, **self.network.state_dict()}
        return {"siglip_width": self.siglip_width, "cue_reach": self.cue_reach}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.siglip_width = vocabulary["siglip_width"]
        self.cue_reach = vocabulary.get("cue_reach", FORMAT_1_CUE_REACH)
        self.centre = tensors.pop("centre")
        self.scale = tensors.pop("scale")
        self.network = nn.Linear(len(self.centre), sum(HEAD_WIDTHS))
        self.network.load_state_dict(tensors)

    def feature_sets(self) -> list[str]:
        names = super().feature_sets()
        return [*names, SIGLIP] if self.siglip_width else names

    def _feature_blocks(self, pairs: Pairs) -> list[FeatureBlock]:
        blocks = self._text_blocks(pairs)
        if self.picture_width:
            blocks.append(self._picture_block(pairs, self.picture, self.picture_width, self.config.picture_weight))
        if self.siglip_width:
            blocks.append(self._picture_block(pairs, SIGLIP, self.siglip_width, self.config.siglip_weight))
        if self.reads_tags:
            blocks += self._tag_blocks(pairs)
        return blocks

    def _text_blocks(self, pairs: Pairs) -> list[FeatureBlock]:
        """The embedding of the post, that of the possessee in its context, and the cues."""
        encoder = self.resources.encoders.open(self.config.encoder)
        texts = [context.text for context in pairs.without_html]
        spans = [(context.possessee.start, context.possessee.end) for context in pairs.without_html]
        post, possessee = encoder.encode_spans(texts, spans, layers=self.config.encoder_layers)
        cues = np.array([_cues(context) for context in pairs.contexts(self.cue_reach)], np.float32)
        all_pairs = np.ones(len(pairs), bool)
        return [
            FeatureBlock(post, all_pairs, weight=1.0),
            FeatureBlock(possessee, all_pairs, weight=1.0),
            FeatureBlock(cues, all_pairs, CUES_WEIGHT),
        ]

    def _picture_block(self, pairs: Pairs, name: str | None, width: int, weight: float) -> FeatureBlock:
        pooled = torch.from_numpy(self.pooled_features(pairs.table, name, width))
        unit_length = F.normalize(pooled).numpy()
        has_picture = np.asarray(unit_length.any(axis=1))
        return FeatureBlock(unit_length, has_picture, weight)

    def _tag_blocks(self, pairs: Pairs) -> list[FeatureBlock]:
        """The embedding of the tags as one text, and the best cosine between a tag and the possessee.

        That cosine tells whether the possessee is in the picture.
        """
        encoder = self.resources.encoders.open(self.config.encoder)
        tags_of_pair = self.top_tags(pairs.table)
        possessees = [span.text for span in pairs.spans]
        words = list(dict.fromkeys(chain(possessees, *tags_of_pair)))
        embedding_of = dict(zip(words, encoder.encode(words), strict=True))
        best_cosines = np.zeros((len(pairs), 1), np.float32)
        for row, (possessee, tags) in enumerate(zip(possessees, tags_of_pair, strict=True)):
            best_cosines[row] = max((embedding_of[tag] @ embedding_of[possessee] for tag in tags), default=0)
        tag_embeddings = encoder.encode([", ".join(tags) for tags in tags_of_pair])
        has_tags = np.array([bool(tags) for tags in tags_of_pair])
        return [
            FeatureBlock(tag_embeddings, has_tags, self.config.tags_weight),
            FeatureBlock(best_cosines, has_tags, TAG_MATCH_SHARE * self.config.tags_weight),
        ]

    def _standardised(self, blocks: list[FeatureBlock]) -> Tensor:
        """(N, F). A missing picture becomes zeros, which is the average picture and favours no label."""
        with_nans = [np.where(block.is_present[:, None], block.values, np.nan) for block in blocks]
        features = torch.from_numpy(np.hstack(with_nans))
        return features.sub_(self.centre).mul_(self.scale).nan_to_num_()


def _cues(context: Context) -> list[bool]:
    """Seven signs of who is speaking and whose the object is. An uncased mean embedding blurs them."""
    tokens = tokenize(context.text)
    words = {normalise(token.text) for token in tokens}
    earlier_words = [token.text for token in tokens if token.start < context.possessee.start and token.text.isalpha()]
    words_before = [normalise(word) for word in earlier_words[-CUE_WORDS:]]
    return [
        not FIRST_PERSON.isdisjoint(words),
        not {"we", "our", "us"}.isdisjoint(words),
        not {"my", "our"}.isdisjoint(words_before),
        not {"his", "her", "their", "your"}.isdisjoint(words_before),
        not {"this", "these"}.isdisjoint(words_before),
        not {"a", "an", "the"}.isdisjoint(words_before[-1:]),
        context.possessee.text.islower(),
    ]
