"""Make up a table for each of the three models, in which only the picture tells the answer.

    python examples/demo_tables.py PHOTOS OUT

PHOTOS is the folder that demo_photos.py wrote. OUT gets posts.csv, new_posts.csv, questions.csv and pairs.csv. It also
gets drafts.csv, which all three models can predict for, and the drafts' two photos, which are in no store.
"""

import argparse
import random
from pathlib import Path

from demo_posts import photos_by_account, write_csv, write_posts
from PIL import Image, ImageOps

QUESTIONS = ["What is this?", "Can anyone tell me more about this?", "Where would I find one of these?"]
REMARKS = ["Look at this beauty", "What a beauty", "A real beauty"]
OWNED_SUBJECTS = ("coffee", "motorcycle", "cat")
DRAFT_SUBJECTS = ("motorcycle", "rocket")
QUESTIONS_PER_PHOTO = 2


def question_rows(photos: list[Path], rng: random.Random) -> list[dict]:
    """Questions whose category and answerer follow from the photo's subject."""
    return [
        {
            "question_id": f"q{number}",
            "text": rng.choice(QUESTIONS),
            "image": photo.as_posix(),
            "categories": photo.parent.name,
            "answerers": f"{photo.parent.name}_expert",
        }
        for number, photo in enumerate(photos * QUESTIONS_PER_PHOTO)
    ]


def pair_rows(photos: list[Path], rng: random.Random) -> list[dict]:
    """Posts whose author has the "beauty" if the photo shows one of OWNED_SUBJECTS."""
    return [
        {
            "post_id": f"p{number}",
            "text": f"Day {number}. {rng.choice(REMARKS)}",  # equal texts would count as reposts
            "image": photo.as_posix(),
            "possessee": "beauty",
            "existence": "yes" if photo.parent.name in OWNED_SUBJECTS else "never",
        }
        for number, photo in enumerate(photos)
    ]


def write_drafts(photo_folder: Path, out: Path) -> None:
    """Write drafts.csv and its photos. They are mirrored, so that no store has them."""
    rows = []
    for subject in DRAFT_SUBJECTS:
        name = f"new-{subject}.jpg"
        with Image.open(photo_folder / subject / f"{subject}.jpg") as photo:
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
    write_csv(rows, out / "drafts.csv")


def write_tables(photo_folder: Path, out: Path) -> None:
    write_posts(photos_by_account(photo_folder), out)
    rng = random.Random(0)
    photos = [path.relative_to(photo_folder) for path in sorted(photo_folder.glob("*/*.jpg"))]
    rng.shuffle(photos)
    write_csv(question_rows(photos, rng), out / "questions.csv")
    write_csv(pair_rows(photos, rng), out / "pairs.csv")
    write_drafts(photo_folder, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if not all((arguments.photos / subject).is_dir() for subject in DRAFT_SUBJECTS):
        parser.error(f"{arguments.photos} lacks the sample photos. Write them to a new folder with demo_photos.py")
    write_tables(arguments.photos, arguments.out)
    print(f"Wrote posts.csv, new_posts.csv, questions.csv, pairs.csv and drafts.csv to {arguments.out}")


if __name__ == "__main__":
    main()
