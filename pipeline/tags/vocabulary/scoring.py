"""Ranks a vocabulary's labels for each image embedding.

A label's parent is its general word, as "dog" is for "beagle". Its kind is thing, setting, activity or medium.

Shapes: N images, L labels, D embedding width, C candidates per image.
"""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import pairwise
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
BLOCK = 512  # images that are ranked at once
ARRAYS = ("embeddings", "priors", "parents", "kinds", "centre")
CONTEXT_LABELS = 4  # of each kind


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Decides how labels are ranked and scored, in SigLIP's logits. The defaults rank by match alone."""

    top: int = 10
    scale: float = 117.33  # SigLIP's learned temperature: logits per unit of cosine
    centring: float = 0.3  # share of a label's match with the average picture that is taken off
    baseline: float = 0.0  # share of an image's match with the average label that is taken off
    context: float = 0.0  # added for each unit of likeness to the best matches of the other kinds
    candidates: int = 16  # best matches of each kind that go on to be ranked
    lift: float = 0.0  # added when a specific label ("beagle") speaks for its parent ("dog")
    own_share: float = 0.0  # weight of the parent's own match, against the specific label's
    synonym_cost: float = 0.0  # for a label that means the same as a better tag; less as they differ
    synonym_floor: float = 0.0  # text cosine below which two labels cost each other nothing
    family_cost: float = 0.0  # for each better tag with the same parent
    kind_cost: float = 0.0  # for each better tag of the same kind, which makes room for the setting
    midpoint: float = 5.0  # the logit that scores 0.5
    spread: float = 3.0  # logits per unit of the score's log-odds


@dataclass(frozen=True, kw_only=True, eq=False)
class Vocabulary:
    """Labels with their text embeddings and ranking settings. `tag` picks the best of them for each image."""

    labels: list[str]
    mids: list[str | None]
    embeddings: np.ndarray  # (L, D), unit length
    priors: np.ndarray  # (L,) logits added to each label
    parents: np.ndarray  # (L,) index of each label's parent; its own where it has none
    kinds: np.ndarray  # (L,) ascending: thing, setting, activity, ...
    centre: np.ndarray  # (D,) the average picture's embedding
    settings: Settings = field(default_factory=Settings)

    @classmethod
    def load(cls, path: str | Path) -> "Vocabulary":
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                metadata = json.loads((file.metadata() or {})["vocabulary"])
                arrays = {name: file.get_tensor(name) for name in ARRAYS}
            settings = Settings(**metadata["settings"])
            return cls(labels=metadata["labels"], mids=metadata["mids"], settings=settings, **arrays)
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise Pool5Error(f"{path} is not a readable tag vocabulary ({error}). Restore it from a copy.") from error

    def save(self, path: str | Path) -> None:
        with atomic_path(Path(path)) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """The file's content, which is the same for equal vocabularies."""
        arrays = {name: getattr(self, name) for name in ARRAYS} | {"embeddings": self._label_matrix.astype(np.float16)}
        metadata = {"labels": self.labels, "mids": self.mids, "settings": asdict(self.settings)}
        return safetensors.numpy.save(arrays, metadata={"vocabulary": json.dumps(metadata)})

    def tag(self, embeddings: np.ndarray) -> dict[str, pa.Array]:
        """List columns `labels`, `scores` (0 to 1, descending) and `mids` for unit-length (N, D) embeddings."""
        top = min(self.settings.top, len(self.labels))
        chosen = np.empty((len(embeddings), top), np.int32)
        logits = np.empty((len(embeddings), top), np.float32)
        for start in range(0, len(embeddings), BLOCK):
            rows = slice(start, start + BLOCK)
            candidates, candidate_logits = self._candidates(embeddings[rows])
            chosen[rows], logits[rows] = self._rank(candidates, candidate_logits, top)
        scores = self._scores(logits)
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

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        log_odds = (logits.astype(np.float64) - self.settings.midpoint) / self.settings.spread
        sigmoid = 0.5 + 0.5 * np.tanh(log_odds / 2)  # this form cannot overflow
        return sigmoid.round(4).astype(np.float32)

    def _matches(self, embeddings: np.ndarray) -> np.ndarray:
        """(N, L): every label's logit, divided by the scale."""
        settings = self.settings
        images = on_grid(embeddings, IMAGE_GRID)
        cosines = images @ self._label_matrix.T
        match = cosines + self._label_offsets
        match -= settings.baseline * (images @ self._average_label)[:, None]
        if settings.context:
            match += settings.context / settings.scale * self.context(cosines)
        return match

    def _best_of_each_kind(self, match: np.ndarray, count: int) -> np.ndarray:
        """For each image, the indices of the `count` best labels of every kind, ascending."""
        best = []
        for start, end in self._kind_ranges:
            skip = max(0, end - start - count)
            worst_first = match[:, start:end].argpartition(skip, axis=1)
            best.append(start + worst_first[:, skip:])
        return np.sort(np.hstack(best), axis=1)  # ties go to the earlier label on every machine

    def _candidates(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best labels of each kind and their parents, as (N, C) indices and logits."""
        settings = self.settings
        match = self._matches(embeddings)
        labels = self._best_of_each_kind(match, settings.candidates)
        parents = self.parents[labels]
        logits = np.take_along_axis(match, labels, 1) * settings.scale
        parents_own_logits = np.take_along_axis(match, parents, 1) * settings.scale
        lifted = logits + settings.own_share * (parents_own_logits - logits) + settings.lift
        parent_logits = np.where(parents == labels, logits, lifted)
        label_logits = np.minimum(logits, parent_logits)  # a specific label never ranks above its parent
        return np.hstack([parents, labels]), np.hstack([parent_logits, label_logits])

    def _rank(self, candidates: np.ndarray, logits: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
        """The (N, top) best candidates and their logits. `logits` is overwritten.

        Each round takes the best candidate, and lowers the logits of those that would repeat it.
        """
        rows = np.arange(len(candidates))
        chosen = np.empty((len(candidates), top), np.int32)
        chosen_logits = np.empty((len(candidates), top), np.float32)
        for place in range(top):
            best = logits.argmax(axis=1)
            chosen[:, place] = candidates[rows, best]
            chosen_logits[:, place] = logits[rows, best]
            taken = chosen[:, place, None]
            logits[candidates == taken] = -np.inf
            if self._costs is not None:
                logits -= self._costs.take(taken * len(self.labels) + candidates)  # costs[taken, candidates], faster
        return chosen, chosen_logits

    @cached_property
    def _label_matrix(self) -> np.ndarray:
        return on_grid(self.embeddings, LABEL_GRID)

    @cached_property
    def _average_label(self) -> np.ndarray:
        return on_grid(self._label_matrix.mean(axis=0, dtype=np.float64), LABEL_GRID)

    @cached_property
    def _label_offsets(self) -> np.ndarray:
        """(L,): what each label adds to its cosine, for its prior and for how well it fits any picture."""
        with_average_picture = self._label_matrix @ on_grid(self.centre, IMAGE_GRID)
        return (self.priors / self.settings.scale - self.settings.centring * with_average_picture).astype(np.float32)

    @cached_property
    def _kind_ranges(self) -> list[tuple[int, int]]:
        """The start and end of each kind's labels."""
        _, starts = np.unique(self.kinds, return_index=True)
        return list(pairwise([*starts.tolist(), len(self.labels)]))

    @cached_property
    def _names(self) -> pa.RecordBatch:
        return pa.record_batch({"labels": self.labels, "mids": pa.array(self.mids, pa.string())})

    @cached_property
    def _likeness_across_kinds(self) -> np.ndarray:
        across = likeness(self.embeddings)
        for start, end in self._kind_ranges:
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
        for start, end in self._kind_ranges:
            costs[start:end, start:end] += settings.kind_cost
        return costs


def likeness(embeddings: np.ndarray) -> np.ndarray:
    """(L, L): how close the labels are in meaning, as cosines."""
    # All text embeddings lean one way; without that part, the cosine tells synonyms from the rest.
    centred = on_grid(embeddings, LABEL_GRID).astype(np.float64)
    centred -= centred.mean(axis=0)
    directions = on_grid(centred / np.linalg.norm(centred, axis=1, keepdims=True), LABEL_GRID)
    return directions @ directions.T


def on_grid(vectors: np.ndarray, grid: int) -> np.ndarray:
    """Round to multiples of 1 / grid."""
    return np.rint(vectors.astype(np.float32) * grid) / grid
