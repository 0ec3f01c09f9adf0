import csv

import pytest

from models.possession.labelling import join_labels, write_candidates
from models.possession.pairs import labelled_pairs
from stores.errors import InputError
from stores.tables import read_table

POSTS = [
    {"post_id": "1234567890123456789", "text": '=HYPERLINK("x") my bike,\r\nmy bag', "image": "a.jpg"},
    {"post_id": "007", "text": "@sam 🎸 my guitar"},
    {"post_id": "3", "text": "Nothing of mine"},
]


@pytest.fixture
def candidates(tmp_path):
    assert write_candidates(POSTS, tmp_path / "candidates.csv") == 3
    with open(tmp_path / "candidates.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_no_cell_is_a_formula_and_no_id_a_number(candidates):
    assert not [cell for row in candidates for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]
    assert len({row["pair_id"] for row in candidates if row["pair_id"][0].isalpha()}) == 3


@pytest.mark.parametrize("name", ["pairs.parquet", "pairs.jsonl"])
def test_only_labels_come_back_from_a_ruined_sheet(candidates, tmp_path, name):
    ruined = {"post_id": "1.23457E+18", "text": "#NAME?", "possessee": "?", "start": "1"}
    _, bag, guitar = (row | ruined for row in candidates)
    first = save(tmp_path / "a.csv", [guitar | {"existence": "Yes"}, candidates[0], bag | {"existence": "never"}])
    second = save(tmp_path / "b.csv", [guitar | {"type": "control"}])
    assert join_labels([first, second], POSTS, tmp_path / name).pairs == 2
    pairs, _, _ = labelled_pairs(read_table("pairs", tmp_path / name))
    assert pairs.table.row_keys() == [("007", "guitar", 10), ("1234567890123456789", "bag", 29)]
    assert pairs.table["text"] == [POSTS[1]["text"], POSTS[0]["text"]]
    assert pairs.table["image"] == [None, "a.jpg"]
    assert (pairs.table["existence"], pairs.table["type"]) == (["yes", "never"], ["control", None])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"existence": "yes"}, {"existence": "never"}], "line 3: existence is never, but an earlier row"),
        ([{"existence": "yes", "pair_id": "p1"}], "line 2: the pair_id 'p1' matches no post"),
        ([{"existence": "yse"}], "'yse' is not a label"),
        ([{}], "No row has a label"),
    ],
)
def test_a_wrong_sheet_is_named(candidates, tmp_path, changes, message):
    sheet = save(tmp_path / "a.csv", [candidates[2] | change for change in changes])
    with pytest.raises(InputError, match=message):
        join_labels([sheet], POSTS, tmp_path / "pairs.jsonl")


def test_labels_never_land_on_an_edited_post(candidates, tmp_path):
    sheet = save(tmp_path / "a.csv", [candidates[2] | {"existence": "yes"}])
    with pytest.raises(InputError, match="matches no post"):
        join_labels([sheet], [POSTS[1] | {"text": "@sam 🎸 my jacket"}], tmp_path / "pairs.jsonl")


def test_a_post_with_too_many_objects_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 1 names 501 objects"):
        write_candidates([{"post_id": "a", "text": "my bike, " * 501}], tmp_path / "candidates.csv")


def test_a_sheet_is_never_overwritten(candidates, tmp_path):
    with pytest.raises(InputError, match="may hold labels"):
        write_candidates(POSTS, tmp_path / "candidates.csv")


def test_joined_pairs_are_not_written_as_csv_which_would_escape_their_text(candidates, tmp_path):
    sheet = save(tmp_path / "a.csv", [candidates[2] | {"existence": "yes"}])
    with pytest.raises(InputError, match=r"\.parquet or \.jsonl"):
        join_labels([sheet], POSTS, tmp_path / "pairs.csv")
