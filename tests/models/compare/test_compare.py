import statistics

import pytest

from models import load, train
from models.compare import command as module
from models.compare import compare
from stores.errors import InputError
from tests.builders import build_store
from tests.models.builders import tiny_encoder
from tests.models.cqa.builders import SMALL, questions, without

ROWS = without(questions(80)[0], "image", "answerers")
OPTIONS = {"data": ROWS, "settings": SMALL | {"epochs": 1}, "device": "cpu", "progress": False}


def test_rows_are_the_mean_and_spread_of_ordinary_runs(tmp_path):
    result = compare("cqa", variants=["text-only,random"], sweeps=["dropout=0,0.5"], seeds=2, **OPTIONS)
    names = [f"{variant} dropout={value}" for variant in ("text-only", "random") for value in ("0", "0.5")]
    assert [row["name"] for row in result.rows] == [*names, "most frequent (baseline)"]
    options = OPTIONS | {"settings": OPTIONS["settings"] | {"dropout": 0.5}}
    runs = [train("cqa", out=tmp_path / str(seed), variant="text-only", seed=seed, **options) for seed in (0, 1)]
    values = [run.metrics["test"]["metrics"]["micro_f1"] for run in runs]
    assert result.rows[1]["values"]["micro_f1"] == values
    assert result.rows[1]["spread"]["micro_f1"] == statistics.stdev(values)
    low, high = result.rows[1]["interval"]["micro_f1"]
    assert low <= min(values) and max(values) <= high
    assert f"{statistics.mean(values):.3f} [{low:.3f}, {high:.3f}]" in str(result).splitlines()[3]


def test_seeds_that_agree_do_not_hide_the_uncertainty_of_the_test_rows(tmp_path):
    rows = [row | {"answerers": [f"user{number % 5 % 3}"]} for number, row in enumerate(without(ROWS, "categories"))]
    options = OPTIONS | {"data": rows, "settings": {"folds": 2}}
    result = compare("cqa", variants=["weighted-random"], seeds=2, out=tmp_path, **options)
    row, run = result.rows[0], load(tmp_path / "weighted-random" / "seed-0").metrics["test"]
    assert row["spread"]["mrr"] == 0
    low, high = row["interval"]["mrr"]
    assert [low, high] == pytest.approx(run["intervals"]["mrr"]) and high - low > 0.1
    assert row["difference"]["mrr"] == run["differences"]["mrr"]
    assert result.metrics == ["mrr"] and "minus the best baseline" in str(result)


def test_the_default_is_tested_on_the_same_rows_as_the_papers_variants(tmp_path):
    timed = [row | {"created_at": f"{1940 + number}-01-01"} for number, row in enumerate(ROWS)]
    options = OPTIONS | {"data": timed, "settings": SMALL | {"epochs": 1, "encoder": "none"}}  # of both presets
    compare("cqa", variants=["default,random"], preset="paper", seeds=1, out=tmp_path, **options)
    default, paper = (load(tmp_path / name / "seed-0") for name in ("default", "random"))
    assert (default.model.config.preset, paper.model.config.preset) == ("default", "paper")
    assert (default.model.config.encoder, paper.model.config.dimension) == ("none", SMALL["dimension"])
    assert default.seen.tolist() == paper.seen.tolist()


def test_metrics_choose_the_columns():
    result = compare("cqa", variants=["random"], seeds=1, metrics=["top1", "micro_f1"], **OPTIONS)
    assert [list(row["mean"]) for row in result.rows] == [["top1", "micro_f1"]] * 2
    with pytest.raises(InputError, match="Choose from exact_match"):
        compare("cqa", variants=["random"], metrics=["f1"], **OPTIONS)


def test_kept_runs_are_reused_only_for_the_same_settings_and_data(tmp_path, monkeypatch):
    first = compare("cqa", variants=["random"], seeds=2, out=tmp_path, **OPTIONS)
    monkeypatch.delattr(module, "train")
    assert compare("cqa", variants=["random"], seeds=2, out=tmp_path, **OPTIONS) == first
    for change, cause in (({"data": ROWS[1:]}, "data"), ({"settings": {"epochs": 2}}, "epochs")):
        with pytest.raises(InputError, match=f"differs in {cause}"):
            compare("cqa", variants=["random"], out=tmp_path, **OPTIONS | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": ["random", "sna-1"]}, "no variant named 'sna-1'"),
        ({"sweeps": ["dropout"]}, "Write it like"),
        ({"sweeps": ["epochs=1,2"]}, "would do nothing"),
        ({"variants": ["full"], "sweeps": ["dropout=0,2"]}, "dropout is 2"),
        ({"variants": ["full"], "sweeps": ["droput=0"]}, "Did you mean dropout"),
        ({"sweeps": ["seed=1,2"]}, "--seeds"),
        ({"seeds": 0}, "--seeds"),
    ],
)
def test_mistakes_stop_it_before_any_training(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        compare("cqa", out=tmp_path, **arguments, **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_kept_runs_are_not_reused_once_the_store_or_encoder_has_changed(tmp_path):
    (rows, maps), store, encoder = questions(60), tmp_path / "store", tiny_encoder(tmp_path / "encoder")
    paths = [f"{number}.jpg" for number in range(60)]
    build_store(store, paths, {"resnet50": maps})
    options = OPTIONS | {"data": rows, "store": store, "settings": {"encoder": encoder, "epochs": 1}}
    compare("cqa", seeds=1, out=tmp_path / "runs", **options)
    tiny_encoder(encoder, layers=1)
    with pytest.raises(InputError, match="differs in encoder"):
        compare("cqa", seeds=1, out=tmp_path / "runs", **options)
    tiny_encoder(encoder)
    build_store(store, paths, {"siglip": maps[:, 0, 0]})
    with pytest.raises(InputError, match="differs in inputs"):
        compare("cqa", seeds=1, out=tmp_path / "runs", **options)
