"""Chooses the default vocabulary's weights and settings, and measures that whole choice by cross-validation.

python -m benchmarks.tag_fit tag-store judged/labels.jsonl coco/labels.jsonl

The store and the files are those of `benchmarks.tag_quality`. Nothing is fitted for a single label.
"""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import click
import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks import tag_quality as quality
from pipeline.networks.siglip_text import TextTower
from pipeline.tags.vocabulary import DEFAULT, SHIPPED, Settings, Vocabulary, build
from stores import FeatureStore, manifest

FOLDS = 5
TOP = 5
CANDIDATES = 60  # of each photo, for the regression
# The regression also learns which words get judged at all, so only part of its trait weights is used.
STRENGTHS = (0.3, 0.4, 0.5, 0.6, 0.7)
THING_BONUSES = (1.0, 2.0, 3.0)  # in logits: what is shown, and in which medium, comes first
BEHIND = ("setting", "activity")
RANKING = {"lift": 1.0, "own_share": 0.25, "synonym_cost": 0.5, "synonym_floor": 0.4, "family_cost": 0.3}
MOST_GENERIC = 1.1  # how well the tags may fit other photos, against Cloud Vision's


@dataclass(frozen=True)
class Photos:
    """Labelled photos with their embeddings."""

    rows: list[quality.Photo]
    embeddings: np.ndarray

    def part(self, mask: np.ndarray) -> "Photos":
        return Photos([self.rows[number] for number in np.flatnonzero(mask)], self.embeddings[mask])

    def words(self, vocabulary: Vocabulary, top: int = TOP) -> quality.Words:
        return [row[:top] for row in vocabulary.tag(self.embeddings)["labels"].to_pylist()]

    def scores(self, vocabulary: Vocabulary) -> np.ndarray:
        return vocabulary.tag(self.embeddings)["scores"].flatten().to_numpy()


def logistic(columns: list[np.ndarray], confirmed: np.ndarray) -> LogisticRegression:
    return LogisticRegression(C=1e4, solver="newton-cholesky").fit(np.stack(columns, axis=1), confirmed)


def regression(labels: Vocabulary, traits: dict[str, np.ndarray], judged: Photos) -> tuple[Settings, dict[str, float]]:
    """The settings and weights that best predict which of a photo's closest labels are confirmed."""
    settings = Settings()
    texts = labels.embeddings.astype(np.float32)
    cosines = judged.embeddings @ texts.T
    centred = settings.scale * (cosines - settings.centring * texts @ labels.centre)
    closest = np.argsort(-centred, axis=1)[:, :CANDIDATES]
    confirmed = quality.judgements(judged.rows, np.array(labels.labels)[closest].tolist()) == quality.CONFIRMED
    match = np.take_along_axis(centred, closest, 1).ravel()
    average = settings.scale * cosines.mean(axis=1).repeat(CANDIDATES)
    columns = {name: values[closest].ravel() for name, values in traits.items()}
    columns["context"] = np.take_along_axis(labels.context(cosines), closest, 1).ravel()

    of_match, of_average, *others = logistic([match, average, *columns.values()], confirmed).coef_[0].tolist()
    weights = {name: weight / of_match for name, weight in zip(columns, others, strict=True)}
    return Settings(baseline=round(-of_average / of_match, 2), context=round(weights.pop("context"), 2)), weights


def calibrated(vocabulary: Vocabulary, judged: Photos) -> Vocabulary:
    """The same tags, with scores that estimate the chance of being confirmed."""
    settings = vocabulary.settings
    scores = judged.scores(vocabulary).astype(np.float64)
    logits = settings.midpoint + settings.spread * np.log(scores / (1 - scores))
    confirmed = quality.judgements(judged.rows, judged.words(vocabulary, settings.top)) == quality.CONFIRMED
    model = logistic([logits], confirmed)
    slope, intercept = model.coef_.item(), model.intercept_.item()
    settings = replace(settings, midpoint=round(-intercept / slope, 2), spread=round(1 / slope, 2))
    return replace(vocabulary, settings=settings)


def choose(
    labels: Vocabulary, traits: dict[str, np.ndarray], judged: Photos, coco: Photos
) -> tuple[Vocabulary, dict[str, float]]:
    """The setting that does best on both sets of photos without favouring words that fit any picture."""
    settings, fitted = regression(labels, traits, judged)
    cloud_vision = [photo["google_labels"][:TOP] for photo in judged.rows]
    limit = MOST_GENERIC * quality.fits_other_photos(judged.rows, cloud_vision)
    labels = replace(labels, settings=replace(settings, **RANKING))
    tried = []
    for strength, bonus in product(STRENGTHS, THING_BONUSES):
        weights = {name: round(strength * weight - bonus * (name in BEHIND), 2) for name, weight in fitted.items()}
        vocabulary = build.weighted(labels, traits, weights)
        words = judged.words(vocabulary)
        excess = max(0, quality.fits_other_photos(judged.rows, words) - limit)
        right = quality.judgements(judged.rows, words).mean()  # confirmed less wrong
        objects = quality.names_an_object(coco.rows, coco.words(vocabulary)).mean()
        tried.append(((-excess, right + objects), weights))
    _, weights = max(tried, key=lambda trial: trial[0])
    return calibrated(build.weighted(labels, traits, weights), judged), weights


def load(store: FeatureStore, path: Path) -> Photos:
    rows = quality.read_photos(path)
    return Photos(rows, store.features(manifest.EMBEDDING, [row["image"] for row in rows]).astype(np.float32))


@click.command()
@click.argument("store")
@click.argument("judgements", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("objects", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(store: str, judgements: Path, objects: Path) -> None:
    judged, coco = (load(FeatureStore(store), path) for path in (judgements, objects))
    labels = Vocabulary.load(DEFAULT)
    traits = build.label_traits(labels, TextTower().tokenizer.log_probabilities(labels.labels))

    rows, words, scores, right = [], [], [], []
    for fold in range(FOLDS):
        held = np.arange(len(judged.rows)) % FOLDS == fold
        coco_held = np.arange(len(coco.rows)) % FOLDS == fold
        vocabulary, _ = choose(labels, traits, judged.part(~held), coco.part(~coco_held))
        test = judged.part(held)
        coco_test = coco.part(coco_held)
        rows += test.rows
        words += test.words(vocabulary, vocabulary.settings.top)
        scores += test.scores(vocabulary).tolist()
        right += quality.names_an_object(coco_test.rows, coco_test.words(vocabulary)).tolist()
    quality.show_judgements("cross-validated", rows, [row[:TOP] for row in words])
    quality.show_bands(quality.judgements(rows, words), np.array(scores))
    quality.show_objects("cross-validated", np.array(right))

    chosen, weights = choose(labels, traits, judged, coco)
    for name, vocabulary in {"chosen on all": chosen, "default-0.1": Vocabulary.load(SHIPPED["default-0.1"])}.items():
        quality.show_judgements(name, judged.rows, judged.words(vocabulary))
        quality.show_objects(name, quality.names_an_object(coco.rows, coco.words(vocabulary)))
    print(f"TRAIT_WEIGHTS = {weights}\nSETTINGS = {chosen.settings}")


if __name__ == "__main__":
    main()
