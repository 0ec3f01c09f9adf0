"""How good a store's tags are, by people's labels.

pool5 extract --images coco/images --images judged/images --features tags --store tag-store
python -m benchmarks.tag_quality tag-store coco/labels.jsonl
python -m benchmarks.tag_quality tag-store judged/labels.jsonl

Each line of a labels file is like {"image": "0009.jpg", "labels": ["bowl", "broccoli"]}. In a file of judgements it
also has "wrong_labels", and "google_labels" with Cloud Vision's tags. A word in neither of the first two lists is
unjudged.
"""

import json
import math
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np

from stores import FeatureStore

Photo = dict[str, Any]  # a line of a labels file
Words = list[list[str]]  # each photo's tags
CONFIRMED, UNJUDGED, WRONG = 1, 0, -1
SCORE_BANDS = (0, 0.4, 0.6, 0.8, 0.9, 1.01)


def read_photos(path: Path) -> list[Photo]:
    """Of COCO's photos, only those with an object other than `person` count."""
    photos = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [photo for photo in photos if set(photo["labels"]) - {"person"}]


def names_an_object(photos: list[Photo], tags: Words) -> np.ndarray:
    """For each photo, whether a tag holds the name of one of its objects as whole words."""
    found = []
    for photo, words in zip(photos, tags, strict=True):
        objects = set(photo["labels"]) - {"person"}
        text = ", ".join(words)
        found.append(any(re.search(rf"\b{re.escape(name)}\b", text) for name in objects))
    return np.array(found)


def judgement(photo: Photo, word: str) -> int:
    if word in photo["labels"]:
        return CONFIRMED
    return WRONG if word in photo["wrong_labels"] else UNJUDGED


def judgements(photos: list[Photo], tags: Words) -> np.ndarray:
    """The judgement of every tag, photo after photo."""
    return np.array([judgement(photo, word) for photo, words in zip(photos, tags, strict=True) for word in words])


def fits_other_photos(photos: list[Photo], tags: Words) -> float:
    """The share confirmed when tags are given to the wrong photos. Words that fit any picture raise it."""
    confirmed = [set(photo["labels"]) for photo in photos]
    others = [
        np.mean([word in labels for other, labels in enumerate(confirmed) if other != own])
        for own, words in enumerate(tags)
        for word in words
    ]
    return float(np.mean(others))


def shares(found: np.ndarray) -> str:
    confirmed = (found == CONFIRMED).sum()
    judged = (found != UNJUDGED).sum()
    return f"{len(found)} tags, {confirmed / len(found):.3f} confirmed, {confirmed / judged:.3f} of those judged"


def show_judgements(name: str, photos: list[Photo], tags: Words) -> None:
    distinct = len({word for words in tags for word in words})
    elsewhere = fits_other_photos(photos, tags)
    print(f"{name}: {shares(judgements(photos, tags))}; {elsewhere:.3f} on other photos; {distinct} distinct words")


def show_bands(found: np.ndarray, scores: np.ndarray) -> None:
    for low, high in pairwise(SCORE_BANDS):
        band = (low <= scores) & (scores < high)
        if band.any():
            print(f"  scores from {low}, {scores[band].mean():.2f} on average: {shares(found[band])}")


def show_objects(name: str, right: np.ndarray) -> None:
    error = math.sqrt(right.mean() * (1 - right.mean()) / len(right))
    print(f"{name}: {right.sum()} of {len(right)} photos, {right.mean():.3f} (standard error {error:.3f})")


@click.command()
@click.argument("store")
@click.argument("labels", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tags", "name", default="tags", show_default=True, help="The tag set to judge.")
@click.option("--top", default=5, show_default=True)
@click.option("--misses", is_flag=True, help="List the COCO photos that no tag got right.")
def main(store: str, labels: Path, name: str, top: int, misses: bool) -> None:
    photos = read_photos(labels)
    tags = FeatureStore(store).tags([photo["image"] for photo in photos], name)
    words = [[tag.label.lower() for tag in row] for row in tags]
    first = [row[:top] for row in words]
    if "wrong_labels" in photos[0]:
        show_judgements("Cloud Vision", photos, [photo["google_labels"][:top] for photo in photos])
        show_judgements(name, photos, first)
        show_bands(judgements(photos, words), np.array([tag.score for row in tags for tag in row]))
        return
    right = names_an_object(photos, first)
    for number in np.flatnonzero(~right) if misses else []:
        print(f"{photos[number]['image']}: {', '.join(first[number])}; labelled {', '.join(photos[number]['labels'])}")
    show_objects(name, right)


if __name__ == "__main__":
    main()
