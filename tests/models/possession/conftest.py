"""A constructed set: the words decide `interest`, and only the picture's tags decide `existence`."""

import numpy as np
import pytest

from tests.builders import build_store

OBJECTS = ["bike", "guitar", "jacket"]
FEELINGS = {"love": "yes", "hate": "no"}
OWNED_TAGS, OTHER_TAGS = ["dog", "garden", "home"], ["screenshot", "logo", "poster"]
FILLER_TAGS = ["sky", "red", "street", "whipped cream"]
POSTS = 160


@pytest.fixture(scope="package")
def constructed(tmp_path_factory):
    """The rows and their store."""
    rng = np.random.default_rng(0)
    rows, tags = [], []
    for number, serial in enumerate(rng.permutation(POSTS)):  # without a serial, the texts would be reposts
        owned, feeling, thing = number % 2 == 0, rng.choice(list(FEELINGS)), rng.choice(OBJECTS)
        row = {"post_id": f"n{number}", "text": f"{serial} I {feeling} the {thing}", "image": f"{number}.jpg"}
        row |= {"possessee": str(thing), "existence": "yes" if owned else "never", "interest": FEELINGS[feeling]}
        if owned:
            row |= {"type": "control" if thing == "jacket" else "alienable", "before": "yes", "during": "yes"}
        rows.append(row)
        telling = rng.choice(OWNED_TAGS if owned else OTHER_TAGS, 2, replace=False)
        tags.append(rng.permutation([*telling, *rng.choice(FILLER_TAGS, 2, replace=False)]).tolist())
    arrays = {"resnet50": rng.random((POSTS, 7, 7, 8)), "inception": rng.random((POSTS, 8))}
    arrays["siglip"] = rng.normal(size=(POSTS, 8))
    store = tmp_path_factory.mktemp("possession") / "store"
    build_store(store, [row["image"] for row in rows], arrays, tags)
    return rows, store


@pytest.fixture(scope="package")
def vectors(tmp_path_factory):
    """Two GloVe files. "adore" and "loathe" are in no post, and have the vectors of "love" and "hate"."""
    rng = np.random.default_rng(0)
    words = " ".join(["i", "the", *OBJECTS, *FEELINGS, *OWNED_TAGS, *OTHER_TAGS, *FILLER_TAGS]).split()
    paths = []
    for width in (12, 6):
        table = {word: rng.normal(size=width) for word in words}
        table |= {"adore": table["love"], "loathe": table["hate"]}
        paths.append(tmp_path_factory.mktemp("glove") / "vectors.txt")
        paths[-1].write_text("".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in table.items()))
    return [str(path) for path in paths]
