import pandas as pd
import pytest

from stores.errors import InputError
from stores.tables import read_table
from stores.tables.training_columns import TrainingColumns, column_record

EXPORT = {"id": "1", "user": "Ann", "body": "hi @bo", "text": "a summary", "timestamp": "2024-01-31", "likes": "3"}
MAPPING = {"post_id": "id", "author": "user", "text": "body", "created_at": "timestamp"}
PLAIN = {"post_id": "1", "author": "ann", "text": "hi @bo", "created_at": "2024-01-31"}
WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_columns_are_mapped_and_the_rest_are_named(tmp_path, said, name):
    WRITERS[name](pd.DataFrame([EXPORT]), tmp_path / name)
    table = read_table("posts", tmp_path / name, columns=MAPPING)
    assert table.fingerprint() == read_table("posts", [PLAIN]).fingerprint()
    assert said.messages == [f"Ignored columns of {tmp_path / name}: 'text', 'likes'."]
    assert table.take([0]).mapping == MAPPING


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(("created_at", name) for name in ("timestamp", "Date", "created_utc", "CreationDate", "posted_at")),
        ("image", "image_path"),
        ("mentions", "user_mentions"),
        ("categories", "Tags"),
        ("answerers", "answered_by"),
        ("title", "subject"),
        ("author", "OwnerUserId"),
    ],
)
def test_a_column_under_another_name_stops_until_it_is_mapped_or_dismissed(ours, theirs):
    kind, row = "questions", {"question_id": 1, "text": "x"}
    if ours == "mentions":
        kind, row = "posts", {"post_id": 1, "author": "a", "text": "x"}
    rows = [row | {theirs: "2024-01-31"}]
    with pytest.raises(InputError, match=f"--column {ours}={theirs} to use it, or --column {ours}= to go without"):
        read_table(kind, rows)
    assert read_table(kind, rows, columns={ours: theirs})[ours][0]
    assert read_table(kind, rows, columns={ours: None}).fingerprint() == read_table(kind, [row]).fingerprint()
    assert ours in read_table(kind, [rows[0] | {ours: "2024-01-31" if ours == "created_at" else None}])


def test_dismissed_mentions_are_read_from_the_text():
    assert read_table("posts", [PLAIN | {"mentions": "2"}], columns={"mentions": ""})["mentions"] == [["bo"]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "--column post_id=id --column author=user"),
        ({"timestamp": "created_at"}, "no column 'timestamp'. Write --column OURS=THEIRS"),
        (MAPPING | {"text": "bodies"}, "no column named 'bodies' to read as text"),
    ],
)
def test_a_wrong_mapping_names_the_remedy(columns, message):
    with pytest.raises(InputError, match=message):
        read_table("posts", [EXPORT], columns=columns)


def test_later_tables_are_read_as_the_training_table_was(said):
    table = read_table("posts", [EXPORT], columns=MAPPING)
    columns = TrainingColumns(**column_record(table))
    assert columns.read("posts", [EXPORT]).fingerprint() == table.fingerprint()
    assert columns.read("posts", [PLAIN]).fingerprint() == table.fingerprint()
    assert columns.read("posts", [EXPORT], {"text": "text"})["text"] == ["a summary"]

    said.clear()
    draft = {"id": 2, "user": "a", "body": "x"}
    for _ in range(2):
        columns.read("posts", [draft], labelled=True)
    (message,) = said.messages
    assert "no column named created_at, which training used" in message
    with pytest.raises(InputError, match="--column created_at=date"):
        columns.read("posts", [draft | {"date": "2024-01-31"}], labelled=True)
    assert len(columns.read("posts", [draft | {"date": "2024-01-31"}])) == 1
    with_picture = TrainingColumns(used=["image"])
    with_picture.read("posts", [{"post_id": 2, "author": "a", "text": "x"}])
    assert "no column named image, which training used" in said.messages[-1]
    assert "image" not in columns.read("posts", [PLAIN | {"photo": "unused in training"}])
