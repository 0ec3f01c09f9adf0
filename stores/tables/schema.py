"""The three kinds of table and their columns. A column's role decides how it is parsed, and its Arrow type."""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

Role = Literal["id", "user", "users", "text", "word", "label", "categories", "offset", "time"]

ARROW_TYPES: dict[Role, pa.DataType] = {
    "id": pa.string(),
    "user": pa.string(),
    "users": pa.list_(pa.string()),
    "text": pa.large_string(),
    "word": pa.string(),
    "label": pa.string(),
    "categories": pa.list_(pa.string()),
    "offset": pa.int64(),
    "time": pa.timestamp("us", "UTC"),
}


@dataclass(frozen=True)
class TableKind:
    """Lists the columns of one kind of table."""

    columns: dict[str, Role]
    required: tuple[str, ...]
    key: tuple[str, ...]  # no two rows agree on all of these; the first is the id
    targets: tuple[str, ...]  # what a model predicts or finds itself, so `predict` does not need them
    training_only: tuple[str, ...] = ()  # further columns that `predict` does not read


KINDS = {
    "posts": TableKind(
        columns={
            "post_id": "id",
            "author": "user",
            "text": "text",
            "created_at": "time",
            "image": "word",
            "mentions": "users",
        },
        required=("post_id", "author", "text"),
        key=("post_id",),
        targets=("mentions",),
        training_only=("created_at",),
    ),
    "questions": TableKind(
        columns={
            "question_id": "id",
            "text": "text",
            "title": "text",
            "author": "user",
            "created_at": "time",
            "image": "word",
            "categories": "categories",
            "answerers": "users",
        },
        required=("question_id", "text"),
        key=("question_id",),
        targets=("categories", "answerers"),
    ),
    "pairs": TableKind(
        columns={
            "post_id": "id",
            "text": "text",
            "image": "word",
            "possessee": "word",
            "start": "offset",
            "existence": "label",
            "type": "label",
            "before": "label",
            "during": "label",
            "after": "label",
            "interest": "label",
            "fold": "id",
        },
        required=("post_id", "text"),
        key=("post_id", "possessee", "start"),
        targets=("possessee", "start", "existence", "type", "before", "during", "after", "interest", "fold"),
    ),
}
