"""The files that the manual's examples assume a user has. Add one here when an example needs a new name."""

import csv
import json
from datetime import datetime, timedelta
from pathlib import Path

from examples.demo_posts import write_csv
from tests.pipeline.nights import Download, write_night
from tests.pipeline.pictures import encode, jpeg, scene, write

SHELL_VARIABLES = {"NIGHT": "night1", "CUTOFF": "2020-01-01", "SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "1"}
PHOTOS = ["a/1.jpg", "cat/cat.jpg", "rocket/rocket.jpg", *(f"more/photo-{number}.jpg" for number in range(3))]
THINGS = ["bike", "camera", "jacket"]
USERS = ["ann", "bob", "cy"]


def write_user_files(folder: Path) -> None:
    pictures = {f"crawl/{name}": jpeg(seed) for seed, name in enumerate(PHOTOS)}
    pictures["crawl/b/2.png"] = encode(scene(20), "PNG")
    write(folder, pictures | {"holiday.jpg": jpeg(1), "a.jpg": jpeg(30), "b.jpg": jpeg(31)})
    write_night(folder / "crawl/night1", "webdataset", [Download("https://example.org/7.jpg", "A caption", 21)])

    posts = [post(number) for number in range(90)]
    questions = [question(number) for number in range(70)]
    tables = {
        "posts.csv": posts[:80],
        "new_posts.csv": posts[80:],
        "drafts.csv": posts[80:],
        "later.csv": posts[80:],
        "this_week.csv": posts[80:],
        "toots.csv": [{"id": "t1", "author": "ann", "content": "Hello @bob", "timestamp": "2024-01-01"}],
        "questions.csv": questions[:60],
        "new_questions.csv": questions[60:],
        "pairs.csv": [pair(number) for number in range(120)],
    }
    for name, rows in tables.items():
        write_csv(rows, folder / name)

    tweet = {"id_str": "1000", "text": "Hello", "user": {"screen_name": "ann"}, "entities": {"user_mentions": []}}
    texts = {
        "tweets.jsonl": json.dumps(tweet),
        "Posts.xml": stack_exchange_dump(questions),
        "brands.txt": "acme\nglobex\n",
        "blocklist.txt": "b/2.png\n",
        "former_users.txt": "dee\n",
    }
    write(folder, {name: text.encode() for name, text in texts.items()})


def shared_columns(number: int) -> dict:
    return {
        "author": USERS[number % 3],
        "created_at": (datetime(2024, 1, 1) + timedelta(hours=number)).isoformat(),
        "image": PHOTOS[number] if number < len(PHOTOS) else "",
    }


def post(number: int) -> dict:
    text = f"Day {number} with my {THINGS[number % 3]} @fan{number % 4}"
    return {"post_id": number, "text": text, **shared_columns(number)}


def question(number: int) -> dict:
    thing = THINGS[number % 3]
    labels = {"categories": thing, "answerers": f"{thing}_expert"}
    return {"question_id": number, "text": f"Is this {thing} worth {number}?", **labels, **shared_columns(number)}


def pair(number: int) -> dict:
    row = post(number)
    labels = {"possessee": THINGS[number % 3], "existence": "yes" if number % 2 else "never"}
    return {"post_id": number, "text": row["text"], "image": row["image"], **labels}


def stack_exchange_dump(questions: list[dict]) -> str:
    rows = []
    for number, row in enumerate(questions):
        rows.append(f'<row Id="{number}" PostTypeId="1" Body="{row["text"]}" Tags="|{row["categories"]}|" />')
        rows.append(f'<row Id="{1000 + number}" PostTypeId="2" ParentId="{number}" OwnerUserId="{number % 3}" />')
    return "\n".join(["<posts>", *rows, "</posts>"])


def fill_in_sheets(folder: Path) -> None:
    """Label each sheet of pairs, as the possession page asks its reader to do between two commands.

    ann.csv and bob.csv are two people's copies of sheet.csv, which disagree on one pair.
    """
    for name in ("sheet.csv", "disputes.csv"):
        if (folder / name).exists():
            label_sheet(folder / name, folder / name)
    if (folder / "sheet.csv").exists():
        label_sheet(folder / "sheet.csv", folder / "ann.csv")
        label_sheet(folder / "sheet.csv", folder / "bob.csv", first_label="unk")


def label_sheet(sheet: Path, out: Path, first_label: str = "yes") -> None:
    rows = list(csv.DictReader(sheet.read_text(encoding="utf-8-sig").splitlines()))
    for number, row in enumerate(rows):
        row["existence"] = "never" if number % 2 else "yes"
    rows[0]["existence"] = first_label
    write_csv(rows, out)
