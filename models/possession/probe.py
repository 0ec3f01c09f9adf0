"""The default: six linear heads over frozen embeddings of the post, the possessee, the picture and its tags.

Shapes: N pairs, F features, L labels of all six tasks side by side.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.devices import one_thread
from models.possession.classifier import Classifier, Labelled, State
from models.possession.finder import FIRST_PERSON, Span, normalize, tokenize
from models.possession.labels import TASKS, UNLABELLED, Probabilities
from models.possession.pairs import Pairs
from models.training.loader import Batch, shuffled
from models.training.loop import MIN_STEPS, Trainer
from stores.manifest import EMBEDDING as SIGLIP

WIDTHS = [len(labels) for labels in TASKS.values()]
CUES_WEIGHT = 0.3
MATCH_SHARE = 0.6  # of the tags' weight
CUE_REACH = 300  # characters; a run keeps its own, and the weights above are part of its `scale`
FORMAT_1_CUE_REACH = 300

Block = tuple[np.ndarray, np.ndarray, float]  # features, the rows that have them, their weight


class Probe(Classifier):
    heads: nn.Linear
    centre: Tensor  # (F,)
    scale: Tensor  # (F,)
    siglip_width: int  # 0 when it is not read
    cue_reach: int

    def fit(self, train: Labelled, validation: Labelled | None, trainer: Trainer) -> None:
        """The loss is convex and penalised, so it is run to its optimum with no early stopping."""
        pairs, labels = train
        config, device = self.config, self.resources.device
        self.choose_inputs(pairs)
        self.cue_reach = CUE_REACH
        reads_siglip = self.reads_tags and config.siglip_weight and SIGLIP in self.resources.pictures.recipes
        self.siglip_width = self.resources.pictures.width(SIGLIP) if reads_siglip else 0
        blocks = self._blocks(pairs)
        centres, scales = zip(*map(_standardiser, blocks), strict=True)
        self.centre, self.scale = torch.from_numpy(np.hstack(centres)), torch.from_numpy(np.hstack(scales))
        features = self._joined(blocks).to(device)
        truth = torch.from_numpy(np.stack(list(labels.values()), 1)).to(device)
        weights = [torch.tensor(self.label_weights(labels, t), dtype=torch.float32, device=device) for t in TASKS]
        self.heads = heads = nn.Linear(features.shape[1], sum(WIDTHS))
        nn.init.zeros_(heads.weight)
        nn.init.zeros_(heads.bias)
        steps = max(1, len(pairs) // config.batch_size)

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            """Without the short last one, whose noise would keep the heads from settling."""
            return ({"rows": rows} for rows in shuffled(len(pairs), config.batch_size, rng)[:steps])

        def loss(batch: Batch) -> Tensor:
            rows = batch["rows"] if len(batch["rows"]) < len(pairs) else slice(None)
            logits, wanted = heads(features[rows]).split(WIDTHS, 1), truth[rows].unbind(1)
            total = config.l2 / 2 * heads.weight.square().sum() / len(pairs)
            for scores, target, weight in zip(logits, wanted, weights, strict=True):
                summed = F.cross_entropy(scores, target, weight, ignore_index=UNLABELLED, reduction="sum")
                total = total + summed / len(target)
            return total

        with one_thread():
            trainer.fit("heads", heads, batches, loss, steps=steps, least_steps=MIN_STEPS)
        heads.cpu()

    def logits(self, pairs: Pairs) -> Probabilities:
        with torch.no_grad():
            scores = self.heads(self._joined(self._blocks(pairs))).split(WIDTHS, 1)
        return {task: part.numpy() for task, part in zip(TASKS, scores, strict=True)}

    def state(self) -> State:
        tensors = {"centre": self.centre, "scale": self.scale, **self.heads.state_dict()}
        return {"siglip_width": self.siglip_width, "cue_reach": self.cue_reach}, tensors

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.siglip_width = vocabulary["siglip_width"]
        self.cue_reach = vocabulary.get("cue_reach", FORMAT_1_CUE_REACH)
        self.centre, self.scale = tensors.pop("centre"), tensors.pop("scale")
        self.heads = nn.Linear(len(self.centre), sum(WIDTHS))
        self.heads.load_state_dict(tensors)

    def feature_sets(self) -> list[str]:
        names = super().feature_sets()
        return [*names, SIGLIP] if self.siglip_width else names

    def _blocks(self, pairs: Pairs) -> list[Block]:
        config, encoder = self.config, self.resources.encoders.open(self.config.encoder)
        spans = [(span.start, span.end) for _, span in pairs.plain]
        post, possessee = encoder.encode_spans([text for text, _ in pairs.plain], spans, layers=config.encoder_layers)
        cues = np.array([_cues(*context) for context in pairs.contexts(self.cue_reach)], np.float32)
        everywhere = np.ones(len(pairs), bool)
        blocks: list[Block] = [(post, everywhere, 1.0), (possessee, everywhere, 1.0), (cues, everywhere, CUES_WEIGHT)]
        pictures = [
            (self.picture, self.picture_width, config.picture_weight),
            (SIGLIP, self.siglip_width, config.siglip_weight),
        ]
        for name, width, weight in pictures:
            if width:
                pooled = F.normalize(torch.from_numpy(self.pooled(pairs, name, width))).numpy()
                blocks.append((pooled, np.asarray(pooled.any(1)), weight))
        return blocks + self._tag_blocks(pairs) if self.reads_tags else blocks

    def _tag_blocks(self, pairs: Pairs) -> list[Block]:
        """The tags as a text, and how close the closest is to the possessee: is it in the picture?"""
        encoder, weight = self.resources.encoders.open(self.config.encoder), self.config.tags_weight
        tags, possessees = self.top_tags(pairs.table), [span.text for span in pairs.spans]
        tagged = np.array([bool(labels) for labels in tags])
        words = list(dict.fromkeys(chain(possessees, *tags)))
        vectors = dict(zip(words, encoder.encode(words), strict=True))
        match = [
            [max((vectors[label] @ vectors[possessee] for label in labels), default=0)]
            for possessee, labels in zip(possessees, tags, strict=True)
        ]
        return [
            (encoder.encode([", ".join(labels) for labels in tags]), tagged, weight),
            (np.array(match, np.float32), tagged, MATCH_SHARE * weight),
        ]

    def _joined(self, blocks: list[Block]) -> Tensor:
        """(N, F), standardised. A missing picture is the average one, which favours no label."""
        features = torch.from_numpy(np.hstack([np.where(has[:, None], values, np.nan) for values, has, _ in blocks]))
        return features.sub_(self.centre).mul_(self.scale).nan_to_num_()


def _standardiser(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The centre and scale that give a block a total spread of its weight, whatever its width."""
    values, has, weight = block
    present = values[has] if has.any() else np.zeros_like(values)
    spread = float(np.sqrt(present.var(0, dtype=np.float64).sum()))
    # A block that never varies is dropped: scaling it up would only magnify rounding.
    return present.mean(0), np.full(values.shape[1], weight / spread if spread > 1e-2 else 0, np.float32)


def _cues(text: str, span: Span) -> list[bool]:
    """Who is speaking and whose the object is said to be: what an uncased mean embedding blurs."""
    tokens = tokenize(text)
    words = {normalize(token.text) for token in tokens}
    before = [normalize(token.text) for token in tokens if token.start < span.start and token.text.isalpha()][-3:]
    return [
        not words.isdisjoint(FIRST_PERSON),
        not words.isdisjoint({"we", "our", "us"}),
        not {"my", "our"}.isdisjoint(before),
        not {"his", "her", "their", "your"}.isdisjoint(before),
        not {"this", "these"}.isdisjoint(before),
        not {"a", "an", "the"}.isdisjoint(before[-1:]),
        span.text.islower(),
    ]
