"""format1/ holds runs written by release 0.1.0, and never changes. Every later release must predict from them."""

from pathlib import Path

import pytest

from models import load
from models.config import read_settings
from models.registry import model_class
from models.training.train import configure

CASES = {
    "camn": (
        [
            {"post_id": "new0", "author": "user0", "text": "I ride my bike today"},
            {"post_id": "new1", "author": "user1", "text": "I play my guitar today"},
        ],
        "users",
        [["ann"], ["bob"]],
    ),
    "cqa": (
        [
            {"question_id": "new0", "text": "How do I ride a bike, part 0"},
            {"question_id": "new1", "text": "How do I play a guitar, part 1"},
        ],
        "categories",
        [["bike"], ["guitar"]],
    ),
    "possession": (
        [
            {"post_id": "new0", "text": "I want a bike number 0", "possessee": "bike"},
            {"post_id": "new1", "text": "I love my guitar number 1", "possessee": "guitar"},
        ],
        "existence",
        ["never", "yes"],
    ),
}


@pytest.mark.parametrize("model", CASES)
def test_a_format_1_run_predicts_as_it_did(model):
    rows, column, expected = CASES[model]
    run = load(Path(__file__).with_name("format1") / model, device="cpu")
    assert [row[column] for row in run.predict(rows, top=1)] == expected


@pytest.mark.parametrize("model", CASES)
def test_a_format_1_run_still_serves_as_settings(model):
    kind = model_class(model)
    folder = Path(__file__).with_name("format1") / model
    assert configure(kind, read_settings(folder / "config.json", kind.configure)) == load(folder).model.config
