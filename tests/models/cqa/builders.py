"""A constructed forum in which some categories show only in the picture."""

import numpy as np

from tests.builders import build_store

TOPICS = {
    "Pets > Cats": ("kitten purrs whiskers", "ann"),
    "Pets > Dogs": ("puppy barks leash", "bob"),
    "Cars": ("engine brakes tyres", "cyd"),
}
SMALL = {
    "length": 12,
    "embedding": 8,
    "filters": (8, 8, 8),
    "dimension": 16,
    "attention_dimension": 8,
    "expert_dimension": 8,
    "matching_dimension": 8,
    "batch_size": 32,
    "learning_rate": 0.02,
    "dropout": 0.1,
    "precision": "float32",
}
KINDS = ("picture tells", "both tell", "picture unrelated", "no picture")


def questions(count, seed=0):
    """Rows, and a (2, 2, 8) map for the picture of each."""
    rng = np.random.default_rng(seed)
    rows, maps = [], rng.random((count, 2, 2, 8)).astype(np.float32) / 2
    for number in range(count):
        topic, kind = rng.integers(len(TOPICS)), KINDS[number % len(KINDS)]
        category, (words, expert) = list(TOPICS.items())[topic]
        maps[number, :, :, rng.integers(len(TOPICS)) if kind == "picture unrelated" else topic] += 2
        rows.append(
            {
                "question_id": f"q{number}",
                "text": "<p>What is this?</p> " + ("" if kind == "picture tells" else rng.choice(words.split())),
                "image": None if kind == "no picture" else f"{number}.jpg",
                "categories": [category],
                "answerers": [expert, f"passer-by-{number}"],
                "kind": kind,
            }
        )
    return rows, maps


def forum(root, count=300, sets=("resnet50",)):
    """A store at `root`, and its questions."""
    rows, maps = questions(count)
    arrays = {name: maps[:, :, ::-1].copy() if name.endswith("flip") else maps for name in sets}
    build_store(root, [f"{number}.jpg" for number in range(count)], arrays)
    return rows


def without(rows, *columns):
    return [{name: value for name, value in row.items() if name not in columns} for row in rows]
