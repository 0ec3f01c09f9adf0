"""Construct questions and pairs for the demo's photos, in which only the picture tells the answer.

Beside questions.csv and pairs.csv there is drafts.csv, which every model can predict for. Each draft has a mirrored
photo that lies beside it, and is in no store.
"""

import random
from pathlib import Path

from demo_posts import write_csv
from PIL import Image, ImageOps

QUESTIONS = ["What is this?", "Can anyone tell me more about this?", "Where would I find one of these?"]
REMARKS = ["Look at this beauty", "What a beauty", "A real beauty"]
OWNED = ("coffee", "motorcycle", "cat")
DRAFTS = ("motorcycle", "rocket")
ROUNDS = 2  # of questions about each photo


def questions(photos: list[Path], rng: random.Random) -> list[dict]:
    return [
        {
            "question_id": f"q{number}",
            "text": rng.choice(QUESTIONS),
            "image": photo.as_posix(),
            "categories": photo.parent.name,
            "answerers": f"{photo.parent.name}_expert",
        }
        for number, photo in enumerate(photos * ROUNDS)
    ]


def pairs(photos: list[Path], rng: random.Random) -> list[dict]:
    return [
        {
            "post_id": f"p{number}",
            "text": f"Day {number}. {rng.choice(REMARKS)}",  # equal texts would count as reposts
            "image": photo.as_posix(),
            "possessee": "beauty",
            "existence": "yes" if photo.parent.name in OWNED else "never",
        }
        for number, photo in enumerate(photos)
    ]


def drafts(source: Path, out: Path) -> list[dict]:
    rows = []
    for subject in DRAFTS:
        name = f"new-{subject}.jpg"
        with Image.open(source / subject / f"{subject}.jpg") as photo:
            ImageOps.mirror(photo).save(out / name)
        rows.append(
            {
                "post_id": name,
                "question_id": name,
                "author": "reader0",
                "created_at": "2024-02-01",
                "text": "Look at this beauty",
                "image": name,
                "possessee": "beauty",
            }
        )
    return rows


def write(source: Path, out: Path) -> None:
    rng = random.Random(0)
    photos = [path.relative_to(source) for path in sorted(source.glob("*/*.jpg"))]
    rng.shuffle(photos)
    out.mkdir(parents=True, exist_ok=True)
    tables = {"questions": questions(photos, rng), "pairs": pairs(photos, rng), "drafts": drafts(source, out)}
    for name, rows in tables.items():
        write_csv(rows, out / f"{name}.csv")
