import numpy as np
import pyarrow as pa
import pytest

from models.config import with_settings
from models.possession.config import configure
from models.possession.reposts import groups
from models.possession.splits import split_by_post
from stores.errors import InputError
from stores.tables import read_table
from tests.models.possession.test_pairs import ROW


def posts(count, fold=None):
    """Two pairs a post, a fifth of the posts rare, and an unlabelled row first."""
    rows = [
        ROW
        | {
            "post_id": f"n{i}",
            "text": f"{ROW['text']} {i}",
            "start": start,
            "existence": "never" if i % 5 else "yes",
            "fold": fold and fold(i, start),
        }
        for i in range(count)
        for start in (7, 17)
    ]
    return read_table("pairs", [{"post_id": "plain", "text": "my car"}, *rows])


@pytest.mark.parametrize("folds", [0, 5])
@pytest.mark.parametrize("seed", range(3))
def test_splits_keep_posts_whole_and_are_stratified(folds, seed):
    table, config = posts(125), configure("paper", None)
    config.folds, config.split_seed = folds, seed
    splits = split_by_post(table, config, validate_folds=True)
    for split in splits:
        parts = [table.take(rows) for rows in (split.train, split.validation, split.test)]
        assert [len(part) for part in parts] == [170, 30, 50]
        assert [part["existence"].count("yes") for part in parts] == [34, 6, 10]
        assert sum(len(set(part.ids)) for part in parts) == 125
    if folds:
        assert sorted(np.concatenate([split.test for split in splits])) == list(range(1, 251))


def test_a_fold_column_is_followed_unless_it_splits_a_post():
    config = configure("default", None)
    config.folds = 2
    table = posts(10, lambda post, start: "x" if post < 3 else "y")
    tests = [table.take(split.test)["fold"] for split in split_by_post(table, config, validate_folds=False)]
    assert tests == [["x"] * 6, ["y"] * 14]
    with pytest.raises(InputError, match="row 3 is in another fold than the same post"):
        split_by_post(posts(10, lambda post, start: str(start)), config, validate_folds=False)


def split(table, **settings):
    return split_by_post(table, with_settings(configure("default", None), settings), validate_folds=True)


def pictured(texts, pictures):
    table = read_table("pairs", [ROW | {"post_id": f"n{i}", "text": text} for i, text in enumerate(texts)])
    return table.with_column("image_hash", pa.array(pictures, pa.string()))


def test_a_chain_of_texts_and_pictures_is_one_group():
    texts = ["My car!", "RT @ann: my  CAR https://example.com/a", "Your car", "your car", "A car", "The car"]
    assert groups(pictured(texts, [None, "a", "a", "b", None, None])).tolist() == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(("posts", "sharing", "joined"), [(40, 10, True), (40, 11, False), (400, 20, True)])
def test_a_placeholder_picture_joins_nothing(posts, sharing, joined):
    table = pictured([f"car {i}" for i in range(posts)], ["a"] * sharing + [None] * (posts - sharing))
    assert len(set(groups(table)[:sharing])) == (1 if joined else sharing)


@pytest.mark.parametrize("folds", [0, 3])
@pytest.mark.parametrize("seed", range(3))
def test_no_text_or_picture_is_in_two_parts(folds, seed):
    texts, pictures = np.random.default_rng(seed).integers(200, size=(2, 120))
    table = pictured([f"car {n}" for n in texts], [f"p{n}" for n in pictures])
    for parts in split(table, folds=folds, split_seed=seed):
        rows = parts.train, parts.validation, parts.test
        assert sorted(np.concatenate(rows)) == list(range(120))
        for values in (texts, pictures):
            assert sum(len(set(values[part])) for part in rows) == len(set(values))


@pytest.mark.parametrize(
    ("fold", "message"),
    [
        (lambda post, start: str(post % 4), "names 4. Use --folds 4"),
        (lambda post, start: str(post % 5) if post else None, "row 2 has labels but no fold"),
    ],
)
def test_an_unusable_fold_column_is_refused_unless_the_split_is_random(fold, message):
    with pytest.raises(InputError, match=message):
        split(posts(20, fold), folds=5)
    assert len(split(posts(20, fold), folds=5, split="random")) == 5
