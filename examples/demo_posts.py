"""Make up posts in which only the picture tells whom to mention.

    python examples/demo_posts.py PHOTOS OUT

PHOTOS is a folder with one subfolder of photos for each subject, or a CSV with the columns image and subject.
Each subject gets a fan account, which posts a few of the subject's photos. Other users post the rest, with a caption
that gives no hint, and mention that account. OUT gets posts.csv to train on, and new_posts.csv, whose posts are later
and whose photos are in no other post.
"""

import argparse
import csv
import random
import re
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

CAPTIONS = [
    "Look what I came across today",
    "Still thinking about this one",
    "Found my new favourite",
    "What do you make of this?",
    "This made my morning",
    "Worth a closer look",
]
FIRST_POST_TIME = datetime(2024, 1, 1)
POSTS_PER_AUTHOR = 40
MAX_OWN_POSTS = 5  # by each fan account
NEW_SHARE = 0.2  # of each subject's photos, kept for new_posts.csv


class Post(NamedTuple):
    """Who posts which photo, and which account the post mentions, if any."""

    author: str
    photo: str
    mentioned: str | None


def photos_by_account(source: Path) -> dict[str, list[str]]:
    """Group the photos by subject, under the name of the subject's fan account."""
    if source.is_dir():
        photos = [path.relative_to(source) for path in sorted(source.glob("*/*")) if path.is_file()]
        rows = [{"image": path.as_posix(), "subject": path.parent.name} for path in photos]
    else:
        rows = list(csv.DictReader(source.read_text("utf-8-sig").splitlines()))
    grouped = defaultdict(list)
    for row in rows:
        account = re.sub(r"\W", "", row["subject"]).lower() + "_fans"
        grouped[account].append(row["image"])
    return grouped


def construct(grouped: dict[str, list[str]], seed: int = 0) -> tuple[list[dict], list[dict]]:
    """Return the rows of posts.csv and of new_posts.csv, for photos that are grouped by account."""
    rng = random.Random(seed)
    own_posts = []
    training_photos = []
    new_photos = []
    for account, photos in grouped.items():
        shuffled = rng.sample(photos, len(photos))
        own_end = min(MAX_OWN_POSTS, len(photos) // 5)
        new_end = own_end + max(1, round(NEW_SHARE * len(photos)))
        own_posts += [Post(account, photo, None) for photo in shuffled[:own_end]]
        new_photos += [(photo, account) for photo in shuffled[own_end:new_end]]
        training_photos += [(photo, account) for photo in shuffled[new_end:]]

    authors = [f"reader{number}" for number in range(1 + len(training_photos) // POSTS_PER_AUTHOR)]
    training_posts = own_posts + mentioning_posts(training_photos, authors, rng)
    new_posts = mentioning_posts(new_photos, authors, rng)
    rows = [post_row(number, post, rng) for number, post in enumerate(training_posts + new_posts)]
    return rows[: len(training_posts)], rows[len(training_posts) :]


def mentioning_posts(photos: list[tuple[str, str]], authors: list[str], rng: random.Random) -> list[Post]:
    """One post by a random author for each (photo, account), in random order."""
    shuffled = rng.sample(photos, len(photos))
    return [Post(rng.choice(authors), photo, account) for photo, account in shuffled]


def post_row(number: int, post: Post, rng: random.Random) -> dict:
    text = rng.choice(CAPTIONS)
    if post.mentioned:
        text += f" @{post.mentioned}"
    return {
        "post_id": f"p{number}",
        "author": post.author,
        "created_at": (FIRST_POST_TIME + timedelta(hours=number)).isoformat(),
        "text": text,
        "image": post.photo,
    }


def write_posts(grouped: dict[str, list[str]], out: Path) -> None:
    posts, new_posts = construct(grouped)
    out.mkdir(parents=True, exist_ok=True)
    write_csv(posts, out / "posts.csv")
    write_csv(new_posts, out / "new_posts.csv")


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
    grouped = photos_by_account(arguments.photos)
    if len(grouped) < 2:
        parser.error(f"{arguments.photos} needs photos of two subjects or more, each in a subfolder of its own")
    write_posts(grouped, arguments.out)
    print(f"Wrote posts.csv and new_posts.csv to {arguments.out}")


if __name__ == "__main__":
    main()
