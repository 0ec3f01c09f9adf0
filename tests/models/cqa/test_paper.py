import numpy as np
import pytest

from models import load, train
from models.cqa.config import CHANCE, VARIANTS
from models.cqa.paper.inputs import Inputs
from models.pictures.reader import PictureReader
from models.resources import Resources
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import read_table
from tests.models.cqa.builders import SMALL, forum, without


def fit(store, rows, out, variant=None, device="cpu", **settings):
    return train(
        "cqa",
        rows,
        store,
        out,
        preset="paper",
        variant=variant,
        settings=SMALL | settings,
        device=device,
        progress=False,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_and_reloads(pictured, tmp_path, variant, device):
    store, rows, unseen = pictured
    settings = {"epochs": 4, "validation_share": 0, "precision": "float32" if device == "cpu" else "auto"}
    run = fit(store, rows, tmp_path / "run", variant, device, **settings)
    metrics = run.evaluate(unseen).metrics
    if variant in CHANCE:
        assert metrics["exact_match"] < 0.5
    else:
        assert metrics["micro_f1"] > 0.65  # always the commonest gives about 0.55
        assert metrics["mrr"] > 0.7  # and 0.61
    loaded = load(run.folder, store, device=device).predict(unseen)
    tolerance = 0 if device == "cpu" else 0.02  # a GPU adds MCB's sketch in no fixed order
    for ours, theirs in zip(run.predict(unseen), loaded, strict=True):
        assert ours["expert_scores"] == pytest.approx(theirs["expert_scores"], abs=tolerance)
        assert ours == theirs or device != "cpu"


@pytest.mark.parametrize("variant", ["full", "no-attention", "hie-co-att", "mcb"])
def test_a_prediction_does_not_depend_on_the_rest_of_the_batch(pictured, tmp_path, variant):
    store, rows, unseen = pictured
    run = fit(store, rows, tmp_path / "run", variant, epochs=1, tasks="experts")
    batch = [*unseen[:4], {"question_id": "empty", "text": ""}]
    for row, together in zip(batch, run.predict(batch), strict=True):
        assert run.predict([row])[0]["expert_scores"] == pytest.approx(together["expert_scores"], abs=2e-4)


def test_experts_who_each_answer_few_questions_are_learned(tmp_path):
    """Without a bias at the base rate, these steps go to learning that every expert is unlikely."""
    rows = [{"question_id": i, "text": f"about topic{i % 60}", "answerers": [f"u{i % 60}"]} for i in range(600)]
    settings = {"epochs": 6, "learning_rate": 0.01, "validation_share": 0}
    run = fit(tmp_path / "none", rows, tmp_path / "run", "text-only", **settings)
    assert run.metrics["test"]["metrics"]["mrr"] > 0.6


@pytest.mark.parametrize(("task", "column"), [("categories", "categories"), ("experts", "answerers")])
def test_training_starts_from_the_base_rates(tmp_path, task, column):
    rows = [{"question_id": i, "text": "the same", column: [f"u{i % 20}"]} for i in range(200)]
    run = fit(tmp_path / "none", rows, tmp_path / "run", "text-only", epochs=1, learning_rate=1e-9)
    scores = run.model.scorer.score(read_table("questions", rows[:1]))[task].labels
    assert scores.mean() == pytest.approx(1 / 20, abs=0.02)


def test_mixed_precision_trains(pictured, tmp_path):
    store, rows, unseen = pictured
    run = fit(store, rows, tmp_path / "run", epochs=3, tasks="experts", precision="bfloat16")
    assert run.evaluate(unseen).metrics["mrr"] > 0.7


@pytest.fixture
def changed(monkeypatch):
    """By stage, the parts of its network whose weights moved."""
    moved, original = {}, Trainer.fit

    def spy(trainer, name, network, *args, **kwargs):
        before = {key: value.clone() for key, value in network.named_parameters()}
        original(trainer, name, network, *args, **kwargs)
        moved[name] = {key.split(".")[0] for key, value in network.named_parameters() if not value.equal(before[key])}

    monkeypatch.setattr(Trainer, "fit", spy)
    return moved


def test_each_stage_trains_the_right_parts(pictured, tmp_path, changed):
    fit(*pictured[:2], tmp_path / "run", epochs=1)
    combination = {"text_transform", "region_transform", "fusion", "head"}
    assert changed["matching"] == {"text", "text_transform", "region_transform", "score"}
    for task in ("categories", "experts"):
        assert changed[f"{task} stage 1"] == combination | {"text"}
        assert changed[f"{task} stage 2"] == combination | {"halve"}
        assert changed[f"{task} stage 3"] == combination | {"halve", "text"}


@pytest.mark.parametrize(
    ("variant", "stages"),
    [("no-auxiliary", ["experts stage 1"]), ("no-fine-tuning", ["matching", "experts stage 1", "experts stage 2"])],
)
def test_ablations_skip_stages(pictured, tmp_path, changed, variant, stages):
    fit(*pictured[:2], tmp_path / "run", variant, epochs=1, tasks="experts")
    assert list(changed) == stages


@pytest.mark.parametrize("variant", ["no-image-to-texts", "no-text-to-images"])
def test_each_matching_task_is_learned(tmp_path, variant):
    rows = [row for row in forum(tmp_path / "store", 600) if row["kind"] == "both tell"]
    run = fit(tmp_path / "store", rows, tmp_path / "run", variant, epochs=8, tasks="experts", validation_share=0.3)
    assert max(epoch["validation"] for epoch in run.metrics["curves"]["matching"]) > 0.3  # chance is 0.2


def test_mirrored_pictures_are_used_in_training_only(pictured, tmp_path, monkeypatch):
    read, bank = set(), PictureReader.bank
    monkeypatch.setattr(PictureReader, "bank", lambda reader, name, rows: read.add(name) or bank(reader, name, rows))
    store, _, unseen = pictured
    rows = forum(tmp_path / "both", sets=("resnet50", "resnet50-flip"))
    run = fit(tmp_path / "both", rows[:100], tmp_path / "run", epochs=1, tasks="categories")
    assert read == {"resnet50", "resnet50-flip"}
    assert set(run.description["recipes"]) == {"resnet50"}
    assert load(run.folder, store, device="cpu").predict(unseen) == run.predict(unseen)


def test_a_mirrored_picture_stays_with_its_question(tmp_path):
    forum(tmp_path, 40, sets=("resnet50", "resnet50-flip"))
    resources = Resources(tmp_path, "cpu")
    hashes = [None, *resources.store.opened.catalog()["content_hash"].to_pylist()]
    banks = [resources.pictures.bank(name, hashes) for name in ("resnet50", "resnet50-flip")]
    rng = np.random.default_rng(0)
    order = rng.permutation(41)
    (batch,) = Inputs(np.ones((41, 3), int), banks).batches([order], rng)
    rows = order[batch["picture_rows"]]
    plain, mirrored = ((bank.gather(bank.rows[rows]).flatten(1, 2) == batch["regions"]).all((1, 2)) for bank in banks)
    assert (plain ^ mirrored).all()
    assert 10 < mirrored.sum() < 30


def test_a_table_without_pictures_needs_no_store(pictured, tmp_path, changed):
    rows = without(pictured[1], "image", "answerers")
    run = fit(tmp_path / "none", rows, tmp_path / "run", epochs=1)
    assert list(changed) == ["categories stage 1"]
    assert run.predict(pictured[2])[0]["picture_weight"] == 0
    with pytest.raises(InputError, match="Use text-only"):
        fit(tmp_path / "none", rows, tmp_path / "other", "image-only")


def test_an_unknown_variant_lists_the_known():
    with pytest.raises(InputError, match="hie-co-att"):
        train("cqa", [], variant="san-3")
