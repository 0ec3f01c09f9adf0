import numpy as np
import pytest

from models.possession.config import configure
from models.possession.finder import Span
from models.possession.pairs import labelled_pairs
from models.possession.splits import split_by_post
from stores.errors import InputError
from stores.tables import read_table

ROW = {"post_id": "a", "text": "Carl's Car is my car", "possessee": "car", "existence": "yes"}


def read(**changes):
    return labelled_pairs(read_table("pairs", [ROW | changes]))


def test_a_possessee_is_at_its_start_or_else_its_first_whole_word():
    assert read()[0].spans == [Span("car", 7)]
    assert read(start=17)[0].spans == [Span("car", 17)]


def test_labels_are_read_as_people_and_spreadsheets_write_them():
    _, labels = read(existence=" YES", type="Control", before=True, during=0, after="n", interest="interest_yes")
    assert [values[0] for values in labels.values()] == [0, 1, 0, 1, 1, 0]
    _, labels = read(existence="no", before="no")
    assert [values[0] for values in labels.values()] == [1, -1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": 8}, "row 1: .* at character 7 .* start says 8"),
        ({"possessee": "bike"}, "not in the text"),
        ({"possessee": None}, "no possessee"),
        ({"existence": "maybe"}, "column existence: 'maybe' is not a label"),
        ({"existence": "never", "type": "control"}, "type is control, but existence is never"),
    ],
)
def test_a_wrong_row_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


def posts(count, fold=None):
    """Two pairs a post, a fifth of the posts rare, and an unlabelled row first."""
    rows = [
        ROW
        | {
            "post_id": f"n{i}",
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
