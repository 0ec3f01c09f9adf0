import shutil
from itertools import product

import numpy as np
import pytest
import torch

from models import load, train
from models.possession import lstm
from models.possession.config import VARIANTS, configure
from models.possession.labels import ONLY_IF_POSSESSED, TASKS
from models.possession.lstm_network import LstmNetwork
from stores.errors import InputError
from tests.builders import build_store
from tests.models.builders import tiny_encoder

PRESETS = ["default", "paper"]


@pytest.fixture(scope="module")
def fit(constructed, vectors, tmp_path_factory):
    rows, store = constructed
    presets = {
        "default": {"encoder": tiny_encoder(tmp_path_factory.mktemp("encoder")), "epochs": 2},
        "paper": {"vectors": vectors, "epochs": 8, "hidden": 16, "learning_rate": 0.03},
    }

    def fit(preset, variant=None, data=rows, store=store, device="cpu", **settings):
        options = {"preset": preset, "variant": variant, "settings": presets[preset] | settings, "device": device}
        return train("possession", data, store, tmp_path_factory.mktemp("run"), progress=False, **options)

    return fit


@pytest.fixture(scope="module", params=PRESETS)
def run(request, fit):
    return fit(request.param)


def held_out(run, task):
    macro = "macro(yes+never)" if task == "existence" else "macro"  # the set has no unk
    return run.metrics["test"]["metrics"][f"{task}/{macro}/f1"]


@pytest.mark.parametrize("preset", PRESETS)
def test_tags_decide_what_text_cannot(fit, preset):
    text, with_tags = fit(preset, "text"), fit(preset, "text-tags")
    assert held_out(with_tags, "existence") >= 0.9
    assert held_out(text, "existence") <= 0.7
    assert held_out(text, "interest") >= 0.9


@pytest.mark.parametrize("preset", PRESETS)
def test_the_possessee_decides_between_two_objects_of_one_post(fit, preset):
    rows = [
        {"post_id": f"n{number}", "text": f"{number} {text}", "possessee": thing, "existence": label}
        for number, text in enumerate(["I love the bike, hate the guitar", "I hate the guitar, love the bike"] * 30)
        for thing, label in (("bike", "yes"), ("guitar", "never"))
    ]
    metrics = fit(preset, data=rows).metrics["test"]
    assert metrics["metrics"]["existence/macro(yes+never)/f1"] == 1
    assert metrics["baselines"]["logistic"]["existence/macro(yes+never)/f1"] < 0.5


def test_the_default_learns_whether_the_tags_name_the_possessee(fit, tmp_path):
    """Neither the text nor the tags alone tell, and the objects asked about are new."""

    def rows(things):
        return [
            {"post_id": f"n{i}", "text": f"{i} my {thing}", "possessee": thing, "image": f"{shown}.jpg"}
            | {"existence": "yes" if shown == thing else "never"}
            for i, (thing, shown) in enumerate(product(things, repeat=2))
        ]

    old, new = ["bike", "guitar", "van", "mug", "shoe", "drum", "wig"], ["jacket", "spoon"]
    build_store(tmp_path, [f"{thing}.jpg" for thing in old + new], tags=[[thing] for thing in old + new])
    run = fit("default", "text-tags", rows(old), store=tmp_path)
    assert [row["existence"] for row in run.predict(rows(new))] == ["yes", "never", "never", "yes"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_only_its_own_features_and_loads_again(fit, constructed, variant):
    run = fit("paper", variant, epochs=1)
    read = {"text-inception": {"inception"}, "text-resnet": {"resnet50"}, "text-tags": {"tags"}}
    read |= {"text-both": {"inception", "tags"}, "image-only": {"inception", "tags"}, "text-one-hot-tags": {"tags"}}
    sets = read.get(variant, set())
    assert set(run.description["recipes"]) == sets | ({"siglip"} if "tags" in sets else set())
    rows, store = constructed
    assert load(run.folder, store, device="cpu").predict(rows[:9]) == run.predict(rows[:9])


def test_predictions_are_coherent_and_carry_probabilities(run, constructed):
    rows, store = constructed
    predictions = load(run.folder, store, device="cpu").predict(rows)
    assert predictions == run.predict(rows)
    assert {row["existence"] for row in predictions} == {"yes", "never"}
    for row in predictions:
        for task, labels in TASKS.items():
            chances = [row[f"prob_{task}_{label}"] for label in labels]
            if task == "after" or (task in ONLY_IF_POSSESSED and row["existence"] != "yes"):
                assert {row[task], *chances} == {None}
            else:
                assert sum(chances) == pytest.approx(1, abs=1e-4)
                assert row[task] in labels
        assert row["prob_existence_unk"] == 0


def test_plain_posts_give_a_row_for_each_possessee(run):
    posts = [
        {"post_id": "a", "text": "I love my guitar and my cell phone", "image": "0.jpg"},
        {"post_id": "b", "text": "I watch the news"},
        {"post_id": "c", "text": "word " * 5000 + "my bike"},
    ]
    found = [(row["post_id"], row["possessee"], row["start"]) for row in run.predict(posts)]
    assert found == [("a", "guitar", 10), ("a", "cell phone", 24), ("c", "bike", 25003)]
    assert run.predict(posts[1:2]) == []
    assert tuple(run.predict(posts[:1])[0]) == run.model.columns  # the header of a file with no rows


@pytest.mark.parametrize("before", ["I love it ", ""])
def test_a_possessee_inside_an_html_tag_gets_a_prediction(run, before):
    text = f'{before}<img alt="bike">'
    (row,) = run.predict([{"post_id": "a", "text": text, "possessee": "bike", "start": text.index("bike")}])
    assert row["prob_existence_yes"] + row["prob_existence_never"] == pytest.approx(1, abs=1e-4)


def test_a_prediction_does_not_depend_on_the_other_rows(run, constructed):
    plain = {"post_id": "a", "text": "I love the bike"}
    others = [*constructed[0][:5], {"post_id": "b", "text": "I really love the guitar that is here"}]
    assert run.predict([plain, *others])[0] == pytest.approx(run.predict([plain])[0], abs=0.02)


def test_words_unseen_in_training_are_embedded_without_the_vector_files(fit, vectors, tmp_path):
    copies = [shutil.copy(path, tmp_path / f"{number}.txt") for number, path in enumerate(vectors)]
    folder = fit("paper", "text", vectors=copies).folder
    for path in copies:
        path.unlink()
    posts = [{"post_id": word, "text": f"I {word} the bike"} for word in ("love", "adore", "loathe")]
    love, adore, loathe = load(folder, device="cpu").predict(posts)
    assert (adore["interest"], loathe["interest"]) == ("yes", "no")
    assert adore["prob_interest_yes"] == pytest.approx(love["prob_interest_yes"], abs=1e-5)


def test_held_out_words_are_embedded_and_each_file_is_read_once(fit, tmp_path, monkeypatch):
    path, reads, read = tmp_path / "vectors.txt", [], lstm.read_vectors
    path.write_text("".join(f"w{i} 1 {i}\n" for i in range(30)))
    monkeypatch.setattr(lstm, "read_vectors", lambda *arguments: reads.append(1) or read(*arguments))
    run = fit("paper", data=bikes(20), vectors=[path], spare_words=0, folds=3, epochs=1)
    assert run.model.scorers["lstm"].vocabulary.words[2:] == [f"w{i}" for i in range(20)]
    assert len(reads) == 1


def bikes(count):
    return [
        {"post_id": f"n{i}", "text": f"the bike w{i}", "possessee": "bike", "existence": "never" if i % 2 else "yes"}
        for i in range(count)
    ]


def test_a_task_without_validation_labels_borrows_its_epochs(fit):
    rows = bikes(20)
    rows[0]["type"] = "control"  # a stratum of one falls in the middle, which is trained on
    metrics = fit("paper", data=rows, epochs=40, patience=1, refit=True).metrics
    curves = metrics["curves"]
    best = 1 + np.argmax([epoch["validation"] for epoch in curves["existence"]])
    assert len(curves["type"]) == len(curves["refit type"]) == best < 40
    assert any(note.endswith("epochs was borrowed: type.") for note in metrics["test"]["notes"])


def test_reposts_across_a_fold_column_are_noted(fit):
    rows = [row | {"post_id": row["post_id"] + fold, "fold": fold} for row in bikes(10) for fold in "ab"]
    run = fit("default", "logistic", rows, folds=2)
    assert any(note.startswith("20 of these pairs share") for note in run.metrics["test"]["notes"])
    assert load(run.folder, device="cpu").evaluate(bikes(12)).counts["pairs like a training post"] == 10
    regrouped = fit("default", "logistic", rows, folds=2, split="random").metrics["test"]
    assert "pairs like a training post" not in regrouped["counts"]


def test_a_small_set_is_told_how_to_get_figures(fit):
    assert "--folds 5" in fit("default", "logistic", bikes(60)).metrics["test"]["notes"][-1]
    assert "existence/macro(yes+never)/f1" in fit("default", "logistic", bikes(60), folds=5).metrics["test"]["metrics"]


@pytest.mark.parametrize("preset", PRESETS)
def test_the_variant_named_default_is_the_presets_own(preset):
    assert configure(preset, "default") == configure(preset, None)


def test_the_default_finds_a_rare_label_and_says_how_likely_it_is(fit):
    texts = ["I see the bike"] * 150 + ["I love the bike"] * 30 + ["I love the bike"] * 20
    serials = np.random.default_rng(0).permutation(len(texts))
    rows = [
        {"post_id": f"n{i}", "text": f"{serials[i]} {text}", "possessee": "bike"}
        | {"existence": "never" if i < 180 else "yes"}
        for i, text in enumerate(texts)
    ]
    post = [{"post_id": "a", "text": "I love the bike"}]
    (balanced,) = fit("default", data=rows).predict(post)
    assert balanced["existence"] == "yes"
    assert balanced["prob_existence_yes"] == pytest.approx(20 / 50, abs=0.1)
    assert fit("default", data=rows, balance=False).predict(post)[0]["existence"] == "never"


def test_folds_test_every_pair_once_and_give_a_spread(fit, constructed):
    metrics = fit("default", folds=3).metrics
    assert len(metrics["folds"]) == 3
    assert metrics["test"]["counts"]["existence/yes"] == len(constructed[0]) / 2
    assert metrics["test"]["spread"].keys() == metrics["test"]["metrics"].keys()


def test_training_leaves_the_thread_count_alone(fit):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    fit("default", epochs=1)
    after = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert after == 2


def test_padding_does_not_change_the_papers_network():
    widths = {"glove_width": 4, "marker_width": 2, "hidden_width": 3, "picture_width": 0}
    network = LstmNetwork(**widths, label_count=2, reads_text=True, reads_tags=True)
    glove = torch.randn(9, 4)
    short = {"words": [[2, 3]], "is_possessee": [[0, 1]], "tags": [[4]], "picture": [[]]}
    padded = short | {"words": [[2, 3, 0]], "is_possessee": [[0, 1, 0]], "tags": [[4, 0, 0]]}
    scores = [network({name: torch.tensor(v) for name, v in batch.items()}, glove) for batch in (short, padded)]
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("paper", {"vectors": []}, "Give --vectors FILE"),
        ("default", {"vectors": ["glove.txt"]}, "Add --preset paper"),
        ("default", {"variant": "tags"}, "text-tags"),
        ("default", {"data": [{"post_id": "a", "text": "my bike"}]}, "has no labels"),
        ("default", {"split": "time"}, "pairs have no time"),
        ("default", {"data": [row | {"existence": None, "type": "control"} for row in bikes(9)]}, "Fill in existence"),
    ],
)
def test_mistakes_name_their_remedy(fit, preset, options, message):
    with pytest.raises(InputError, match=message):
        fit(preset, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_trained_on_the_gpu_predicts_alike_on_both_devices(fit, constructed, preset):
    run, (rows, store) = fit(preset, device="cuda"), constructed
    assert held_out(run, "existence") >= 0.8
    on_cpu, on_gpu = (load(run.folder, store, device=device).predict(rows) for device in ("cpu", "cuda"))
    assert [r["prob_existence_yes"] for r in on_gpu] == pytest.approx(
        [r["prob_existence_yes"] for r in on_cpu], abs=0.1
    )


def test_a_pair_without_labels_is_not_counted_as_trained_on(fit):
    rows = bikes(30)
    run = fit("default", "logistic", rows[:20] + [row | {"existence": None} for row in rows[20:]])
    assert (run.metrics["rows"]["in the saved model"], run.metrics["split"]["kind"]) == (20, "post")
    assert run.evaluate(rows[15:]).counts["rows seen in training"] == 5
