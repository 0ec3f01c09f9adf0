"""Makes vocabularies from labels. Run as a script, it makes the default one from labels.tsv."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from pipeline.networks.siglip_text import TextTower
from pipeline.tags.vocabulary import DEFAULT, Settings, Vocabulary
from pipeline.tags.vocabulary.own import Entry
from pipeline.tags.vocabulary.scoring import LABEL_GRID, likeness, on_grid
from stores import FeatureStore, manifest

LABELS = Path(__file__).with_name("labels.tsv")
KINDS = ("thing", "setting", "activity", "medium")
TEMPLATES = ("a photo of a {}", "an image with {} in it")
RAREST = -15.0  # a log-probability: all rarer words count alike
NEIGHBOURS = 20

# `python -m benchmarks.tag_fit` prints these two.
TRAIT_WEIGHTS = {  # in logits
    "common": 0.33,
    "general": 21.72,
    "familiar": 2.53,
    "specific": -0.58,
    "setting": -2.87,
    "activity": -3.49,
    "medium": 0.72,
}
SETTINGS = Settings(
    baseline=0.81,
    context=0.86,
    lift=1.0,
    own_share=0.25,
    synonym_cost=0.5,
    synonym_floor=0.4,
    family_cost=0.3,
    midpoint=10.72,
    spread=2.8,
)


def embed_phrases(tower: TextTower, phrases: Sequence[str]) -> np.ndarray:
    """Each phrase's unit-length embedding, averaged over the templates."""
    vectors = tower.embed([template.format(phrase) for phrase in phrases for template in TEMPLATES])
    summed = vectors.reshape(len(phrases), len(TEMPLATES), -1).sum(axis=1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def plain_vocabulary(tower: TextTower, entries: list[Entry]) -> Vocabulary:
    """A user's labels, ranked by match alone: they chose each one, so none gives way to another."""
    return Vocabulary(
        labels=[entry.label for entry in entries],
        mids=[entry.mid for entry in entries],
        embeddings=embed_phrases(tower, [entry.phrase for entry in entries]),
        priors=np.zeros(len(entries), np.float32),
        parents=np.arange(len(entries), dtype=np.int32),
        kinds=np.zeros(len(entries), np.int32),
        centre=Vocabulary.load(DEFAULT).centre,
    )


def label_rows() -> list[dict[str, str]]:
    with LABELS.open(encoding="utf-8", newline="") as file:
        return sorted(csv.DictReader(file, delimiter="\t"), key=lambda row: KINDS.index(row["kind"]))


def label_traits(vocabulary: Vocabulary, log_probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """What makes a label likelier to be right than another that matches as well. Each trait has a mean of 0."""
    embeddings = on_grid(vocabulary.embeddings, LABEL_GRID).astype(np.float64)
    ascending = np.sort(likeness(embeddings), axis=1)
    nearest = ascending[:, -NEIGHBOURS - 1 : -1]  # the last is the label itself
    traits = {
        "common": log_probabilities.clip(RAREST),
        "general": embeddings @ embeddings.mean(axis=0),  # SigLIP rewards detail, so a broad word matches weakly
        "familiar": nearest.mean(axis=1),  # from a field with many labels, such as food or landscape
        "specific": vocabulary.parents != np.arange(len(embeddings)),
    }
    traits |= {kind: vocabulary.kinds == number for number, kind in enumerate(KINDS) if kind != "thing"}
    return {name: values - values.mean(dtype=np.float64) for name, values in traits.items()}


def weighted(vocabulary: Vocabulary, traits: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> Vocabulary:
    """The vocabulary with priors from its labels' traits."""
    priors = np.sum([weights[name] * values for name, values in traits.items()], axis=0)
    return replace(vocabulary, priors=priors.round(2).astype(np.float32))


def default_vocabulary(tower: TextTower, centre: np.ndarray) -> Vocabulary:
    rows = label_rows()
    labels = [row["label"] for row in rows]
    vocabulary = Vocabulary(
        labels=labels,
        mids=[row["mid"] for row in rows],
        embeddings=embed_phrases(tower, [row["phrase"] or row["label"] for row in rows]),
        priors=np.zeros(len(rows), np.float32),
        parents=np.array([labels.index(row["parent"] or row["label"]) for row in rows], np.int32),
        kinds=np.array([KINDS.index(row["kind"]) for row in rows], np.int32),
        centre=centre,
        settings=SETTINGS,
    )
    return weighted(vocabulary, label_traits(vocabulary, tower.tokenizer.log_probabilities(labels)), TRAIT_WEIGHTS)


def mean_embedding(stores: Sequence[str]) -> np.ndarray:
    parts = []
    for store in stores:
        embeddings = FeatureStore(store).arrays(manifest.EMBEDDING)
        parts += [shard.map().features[rows] for shard, rows in embeddings.distinct()]
    return np.concatenate(parts).mean(axis=0, dtype=np.float64).astype(np.float32)


@click.command()
@click.option("--centre-from", "stores", multiple=True, help="Stores whose mean embedding replaces the shipped one.")
@click.option("--weights", help="A folder filled by `pool5 download`.")
def main(stores: tuple[str, ...], weights: str | None) -> None:
    """Write default.safetensors again from labels.tsv."""
    centre = mean_embedding(stores) if stores else Vocabulary.load(DEFAULT).centre
    default_vocabulary(TextTower(weights), centre).save(DEFAULT)


if __name__ == "__main__":
    main()
