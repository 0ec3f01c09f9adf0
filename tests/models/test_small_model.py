"""The model that docs/extending.md adds."""

from models import load, train
from models.registry import MODELS
from tests.models.cqa.builders import forum, without


def test_one_class_and_one_registry_line_make_a_model(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "linear", "examples.small_model:LinearModel")
    store = tmp_path / "store"
    rows = forum(store)
    run = train("linear", rows, store, tmp_path / "run", device="cpu", progress=False)
    assert run.metrics["test"]["verdict"] == "The model beats its best baseline on precision@1."
    assert list(run.description["recipes"]) == ["resnet50"]

    loaded = load(tmp_path / "run", store, device="cpu")
    for drafts in (without(rows[:8], "categories"), without(rows[:8], "categories", "image")):
        assert loaded.predict(drafts, top=2) == run.predict(drafts, top=2)
    assert loaded.update(rows[:1], tmp_path / "updated").metrics["updates"][-1]["trained_again"]
