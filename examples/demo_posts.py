"""Construct posts in which only the picture tells whom to mention.

    python examples/demo_posts.py PHOTOS OUT

PHOTOS is a folder with one subfolder of photos per subject, or a CSV with the columns image and subject.
Each subject gets an account, which posts a few of its photos. Everyone else posts the rest under
captions that say nothing, and mentions the account of the photo's subject. OUT gets posts.csv to train
on and new_posts.csv, whose photos are in no other post.
"""

import argparse
import csv
import random
import re
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path

CAPTIONS = [
    "Look what I came across today",
    "Still thinking about this one",
    "Found my new favourite",
    "What do you make of this?",
    "This made my morning",
    "Worth a closer look",
]
POSTS_PER_AUTHOR = 40
OWN_POSTS = 5  # of each subject's account, at most
NEW_SHARE = 0.2


def subjects(source: Path) -> dict[str, list[str]]:
    if source.is_dir():
        photos = [path.relative_to(source) for path in sorted(source.glob("*/*")) if path.is_file()]
        rows = [{"image": path.as_posix(), "subject": path.parent.name} for path in photos]
    else:
        rows = list(csv.DictReader(source.read_text("utf-8-sig").splitlines()))
    grouped = defaultdict(list)
    for row in rows:
        grouped[re.sub(r"\W", "", row["subject"]).lower() + "_fans"].append(row["image"])
    return grouped


def construct(grouped: dict[str, list[str]], seed: int = 0) -> tuple[list[dict], list[dict]]:
    rng = random.Random(seed)
    own, known, new = [], [], []
    for account, photos in grouped.items():
        photos = rng.sample(photos, len(photos))
        first, second = min(OWN_POSTS, len(photos) // 5), max(1, round(NEW_SHARE * len(photos)))
        own += [(account, photo, "") for photo in photos[:first]]
        new += [(photo, account) for photo in photos[first : first + second]]
        known += [(photo, account) for photo in photos[first + second :]]
    authors = [f"reader{number}" for number in range(1 + len(known) // POSTS_PER_AUTHOR)]
    mentions = [(rng.choice(authors), *post) for part in (known, new) for post in rng.sample(part, len(part))]
    posts = [
        {
            "post_id": f"p{number}",
            "author": author,
            "created_at": (datetime(2024, 1, 1) + timedelta(hours=number)).isoformat(),
            "text": rng.choice(CAPTIONS) + (f" @{account}" if account else ""),
            "image": photo,
        }
        for number, (author, photo, account) in enumerate(own + mentions)
    ]
    return posts[: -len(new)], posts[-len(new) :]


def write(grouped: dict[str, list[str]], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, posts in zip(("posts.csv", "new_posts.csv"), construct(grouped), strict=True):
        write_csv(posts, out / name)


def write_csv(rows: list[dict], path: Path) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if len(grouped := subjects(arguments.photos)) < 2:
        parser.error(f"{arguments.photos} needs photos of two subjects or more, each in a subfolder of its own")
    write(grouped, arguments.out)
    print(f"Wrote posts.csv and new_posts.csv to {arguments.out}")


if __name__ == "__main__":
    main()
