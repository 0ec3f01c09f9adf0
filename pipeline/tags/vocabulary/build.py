"""Makes vocabularies from labels. Run as a script, it makes the default one from labels.tsv."""

import csv
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from pipeline.networks.siglip_text import TextTower
from pipeline.tags.vocabulary import DEFAULT, Settings, Vocabulary
from pipeline.tags.vocabulary.own import Entry
from stores import FeatureStore, manifest

LABELS = Path(__file__).with_name("labels.tsv")
KINDS = ("thing", "setting", "activity", "medium")
TEMPLATES = ("a photo of a {}", "an image with {} in it")
SETTINGS = Settings(lift=1.5, own_share=0.25, synonym_cost=1.5, synonym_floor=0.4, family_cost=0.8, kind_cost=0.3)
# Common words are likelier to be right, and read better. All rare ones count alike.
COMMON_WORD_WEIGHT = 0.2
RAREST, TYPICAL = -15.0, -12.0  # log-probabilities


def embed_phrases(tower: TextTower, phrases: Sequence[str]) -> np.ndarray:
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


def default_vocabulary(tower: TextTower, centre: np.ndarray) -> Vocabulary:
    rows = label_rows()
    labels = [row["label"] for row in rows]
    return Vocabulary(
        labels=labels,
        mids=[row["mid"] for row in rows],
        embeddings=embed_phrases(tower, [row["phrase"] or row["label"] for row in rows]),
        priors=COMMON_WORD_WEIGHT * (tower.log_probabilities(labels).clip(RAREST) - TYPICAL),
        parents=np.array([labels.index(row["parent"] or row["label"]) for row in rows], np.int32),
        kinds=np.array([KINDS.index(row["kind"]) for row in rows], np.int32),
        centre=centre,
        settings=SETTINGS,
    )


@click.command()
@click.option("--centre-from", "stores", multiple=True, help="Stores whose mean embedding replaces the shipped one.")
@click.option("--weights", help="A folder filled by `pool5 download`.")
def main(stores: tuple[str, ...], weights: str | None) -> None:
    """Write default.safetensors again from labels.tsv."""
    if stores:
        sets = [FeatureStore(store).arrays(manifest.EMBEDDING) for store in stores]
        total = sum(shard.map().features.sum(axis=0, dtype=np.float64) for one in sets for shard, _ in one.distinct())
        centre = np.asarray(total / sum(map(len, sets)), np.float32)
    else:
        centre = Vocabulary.load(DEFAULT).centre
    default_vocabulary(TextTower(weights), centre).save(DEFAULT)


if __name__ == "__main__":
    main()
