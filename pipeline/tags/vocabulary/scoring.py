"""From image embeddings to tags.

Shapes: N images, L labels, D embedding width, C candidates per image.
"""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy

from stores.errors import Pool5Error
from stores.files import atomic_path

# Unit vectors on these grids have partial sums that float32 holds exactly (steps of 2^-23, below 2). So an
# image's scores are the same bits whatever its batch, and whichever order the BLAS library adds in.
LABEL_GRID = 2048
IMAGE_GRID = 4096
BLOCK = 512
ARRAYS = ("embeddings", "priors", "parents", "kinds", "centre")
CONTEXT_LABELS = 4  # of each kind


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How matches become tags. Every amount is in SigLIP's logits. The defaults rank by match alone."""

    top: int = 10
    scale: float = 117.33  # SigLIP's learned temperature: logits per unit of cosine
    centring: float = 0.3  # share of a label's match with the average picture that is taken off
    baseline: float = 0.0  # share of an image's match with the average label that is taken off
    context: float = 0.0  # added for each unit of likeness to the best matches of the other kinds
    candidates: int = 16  # best matches of each kind that go on to be ranked
    lift: float = 0.0  # added when a specific label ("beagle") speaks for its plain word ("dog")
    own_share: float = 0.0  # weight of the plain word's own match, against the specific label's
    synonym_cost: float = 0.0  # for a label that means the same as a better tag; less as they differ
    synonym_floor: float = 0.0  # text cosine below which two labels cost each other nothing
    family_cost: float = 0.0  # for each better tag with the same plain word
    kind_cost: float = 0.0  # for each better tag of the same kind, which makes room for the setting
    midpoint: float = 5.0  # the logit that scores 0.5
    spread: float = 3.0  # logits per unit of the score's log-odds


@dataclass(frozen=True, kw_only=True, eq=False)
class Vocabulary:
    """Everything that tagging needs besides the images' embeddings."""

    labels: list[str]
    mids: list[str | None]
    embeddings: np.ndarray  # (L, D), unit length
    priors: np.ndarray  # (L,) logits added to each label
    parents: np.ndarray  # (L,) index of each label's plain word; its own where it has none
    kinds: np.ndarray  # (L,) ascending: thing, setting, activity, ...
    centre: np.ndarray  # (D,) the average picture's embedding
    settings: Settings = field(default_factory=Settings)

    @classmethod
    def load(cls, path: str | Path) -> "Vocabulary":
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                about = json.loads((file.metadata() or {})["vocabulary"])
                arrays = {name: file.get_tensor(name) for name in ARRAYS}
            return cls(labels=about["labels"], mids=about["mids"], settings=Settings(**about["settings"]), **arrays)
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise Pool5Error(f"{path} is not a readable tag vocabulary ({error}). Restore it from a copy.") from error

    def save(self, path: str | Path) -> None:
        with atomic_path(Path(path)) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """The file's content, which is the same for equal vocabularies."""
        arrays = {name: getattr(self, name) for name in ARRAYS} | {"embeddings": self._matrix.astype(np.float16)}
        about = {"labels": self.labels, "mids": self.mids, "settings": asdict(self.settings)}
        return safetensors.numpy.save(arrays, metadata={"vocabulary": json.dumps(about)})

    def tag(self, embeddings: np.ndarray) -> dict[str, pa.Array]:
        """List columns `labels`, `scores` (0 to 1, descending) and `mids` for unit-length (N, D) embeddings."""
        top = min(self.settings.top, len(self.labels))
        chosen = np.empty((len(embeddings), top), np.int32)
        logits = np.empty((len(embeddings), top), np.float32)
        for start in range(0, len(embeddings), BLOCK):
            rows = slice(start, start + BLOCK)
            self._rank(*self._candidates(embeddings[rows]), chosen[rows], logits[rows])
        odds = (logits.astype(np.float64) - self.settings.midpoint) / self.settings.spread
        scores = (0.5 + 0.5 * np.tanh(odds / 2)).round(4).astype(np.float32)
        offsets = pa.array(np.arange(len(embeddings) + 1, dtype=np.int32) * top)
        labels, mids = self._names.take(chosen.ravel()).columns
        columns = {"labels": labels, "scores": pa.array(scores.ravel()), "mids": mids}
        return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}

    def context(self, cosines: np.ndarray) -> np.ndarray:
        """(N, L): each label's likeness to the image's best labels of the other kinds. A chimney fits a rooftop."""
        best = self._best_of_each_kind(cosines, CONTEXT_LABELS)
        total = np.zeros_like(cosines)
        for labels in best.T:
            total += self._likeness_across_kinds[labels]
        return total

    def _matches(self, embeddings: np.ndarray) -> np.ndarray:
        """(N, L): every label's logit, divided by the scale."""
        settings = self.settings
        images = on_grid(embeddings, IMAGE_GRID)
        cosines = images @ self._matrix.T
        match = cosines + self._offsets
        match -= settings.baseline * (images @ self._average_label)[:, None]
        if settings.context:
            match += settings.context / settings.scale * self.context(cosines)
        return match

    def _best_of_each_kind(self, match: np.ndarray, count: int) -> np.ndarray:
        best = []
        for start, end in self._spans:
            skip = max(0, end - start - count)
            best.append(start + match[:, start:end].argpartition(skip, axis=1)[:, skip:])
        return np.sort(np.hstack(best), axis=1)  # ties go to the earlier label on every machine

    def _candidates(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best labels of each kind and their plain words, as (N, C) indices and logits."""
        settings = self.settings
        match = self._matches(embeddings)
        labels = self._best_of_each_kind(match, settings.candidates)
        parents = self.parents[labels]
        logits = np.take_along_axis(match, labels, 1) * settings.scale
        own = np.take_along_axis(match, parents, 1) * settings.scale
        plain = np.where(parents == labels, logits, logits + settings.own_share * (own - logits) + settings.lift)
        # A specific label never ranks above its plain word.
        return np.hstack([parents, labels]), np.hstack([plain, np.minimum(logits, plain)])

    def _rank(self, labels: np.ndarray, logits: np.ndarray, chosen: np.ndarray, chosen_logits: np.ndarray) -> None:
        """Take the best candidate, charge those that would repeat it, and go again."""
        rows = np.arange(len(labels))
        for place in range(chosen.shape[1]):
            best = logits.argmax(axis=1)
            chosen[:, place], chosen_logits[:, place] = labels[rows, best], logits[rows, best]
            taken = chosen[:, place, None]
            logits[labels == taken] = -np.inf
            if self._costs is not None:
                logits -= self._costs.take(taken * len(self.labels) + labels)

    @cached_property
    def _matrix(self) -> np.ndarray:
        return on_grid(self.embeddings, LABEL_GRID)

    @cached_property
    def _average_label(self) -> np.ndarray:
        return on_grid(self._matrix.mean(axis=0, dtype=np.float64), LABEL_GRID)

    @cached_property
    def _offsets(self) -> np.ndarray:
        usual = self._matrix @ on_grid(self.centre, IMAGE_GRID)
        return (self.priors / self.settings.scale - self.settings.centring * usual).astype(np.float32)

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        starts = np.unique(self.kinds, return_index=True)[1].tolist()
        return list(zip(starts, [*starts[1:], len(self.labels)], strict=True))

    @cached_property
    def _names(self) -> pa.RecordBatch:
        return pa.record_batch({"labels": self.labels, "mids": pa.array(self.mids, pa.string())})

    @cached_property
    def _likeness_across_kinds(self) -> np.ndarray:
        across = likeness(self.embeddings)
        for start, end in self._spans:
            across[start:end, start:end] = 0
        return across

    @cached_property
    def _costs(self) -> np.ndarray | None:
        """(L, L): what choosing one label takes off another."""
        settings = self.settings
        if not (settings.synonym_cost or settings.family_cost or settings.kind_cost):
            return None
        costs = np.maximum(likeness(self.embeddings) - settings.synonym_floor, 0)
        costs *= settings.synonym_cost / (1 - settings.synonym_floor)
        costs[self.parents[:, None] == self.parents] += settings.family_cost
        for start, end in self._spans:
            costs[start:end, start:end] += settings.kind_cost
        return costs


def likeness(embeddings: np.ndarray) -> np.ndarray:
    """(L, L): how close the labels are in meaning, as cosines."""
    # All text embeddings lean one way; without that part, the cosine tells synonyms from the rest.
    meaning = on_grid(embeddings, LABEL_GRID).astype(np.float64)
    meaning -= meaning.mean(axis=0)
    meaning = on_grid(meaning / np.linalg.norm(meaning, axis=1, keepdims=True), LABEL_GRID)
    return meaning @ meaning.T


def on_grid(vectors: np.ndarray, grid: int) -> np.ndarray:
    return np.rint(vectors.astype(np.float32) * grid) / grid
