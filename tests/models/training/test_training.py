"""The shared loop, run folder, report and commands, driven through CAMN."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import cli
from examples.demo_posts import construct
from models import load, train
from models.camn.config import CamnConfig
from models.camn.model import Camn
from models.config import Config, read_settings, with_settings
from models.pictures.bank import ImageBank
from models.runs.folder import held_out
from models.runs.results import Evaluation, mean_over_folds
from models.text import cache
from models.text.embedding import Embedder
from models.text.encoder import ENGLISH
from models.training import checkpoint
from models.training.loop import Trainer, median_best_epochs
from models.training.splits import fold_splits
from models.training.train import configure
from stores import catalog, manifest
from stores.errors import InputError, Pool5Error
from stores.files import exclusive
from stores.keys import content_hash
from stores.shards import write_shard
from stores.tables import read_table, write_rows
from tests.builders import build_store, put_rows
from tests.models.builders import tiny_encoder

POSTS = [
    {"post_id": i, "author": f"a{i % 2}", "text": f"on {['tax', 'farm', 'navy'][i % 3]} @u{i % 3}"} for i in range(60)
]
SMALL = {"encoder": "none", "dimension": 8, "hops": 1, "words": 4, "epochs": 3, "precision": "float32"}


def quick(out, posts=POSTS, store="store", **settings):
    return train("camn", posts, store, out, settings=SMALL | settings, device="cpu", progress=False)


def interrupt(monkeypatch, label):
    """Stop the next run at the start of this epoch. Gives the list of the epochs that any run starts."""
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SHARE", float("inf"))
    started, pending, epoch = [], [label], Trainer._epoch

    def watched(self, stage, batches, loss, rate, name, steps):
        if name in pending:
            pending.clear()
            raise KeyboardInterrupt
        started.append(name)
        return epoch(self, stage, batches, loss, rate, name, steps)

    monkeypatch.setattr(Trainer, "_epoch", watched)
    return started


@pytest.mark.parametrize("variant", ["relevance", "coa"])
@pytest.mark.parametrize("label", ["camn epoch 3", "refit camn epoch 1"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, variant, label):
    monkeypatch.chdir(tmp_path)
    whole = quick("whole", variant=variant)
    started = interrupt(monkeypatch, label)
    with pytest.raises(KeyboardInterrupt):
        quick(None, variant=variant)
    resumed = quick(None, variant=variant)
    assert len(started) == len(set(started))
    assert list((tmp_path / "runs").iterdir()) == [tmp_path / resumed.folder]
    assert (resumed.folder / "weights.safetensors").read_bytes() == (whole.folder / "weights.safetensors").read_bytes()
    assert resumed.metrics["test"] == whole.metrics["test"]
    names = {"config.json", "vocabulary.json", "weights.safetensors", "metrics.json", "report.html"}
    names |= {"checksums.json", "test_predictions.parquet"}
    names |= set() if resumed.model.can_update else {"rows.parquet"}
    assert {path.name for path in resumed.folder.iterdir()} == names


def test_a_checkpoint_is_not_resumed_with_other_data_or_settings(tmp_path, monkeypatch):
    interrupt(monkeypatch, "camn epoch 2")
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path)
    with pytest.raises(InputError, match="differs in seed"):
        quick(tmp_path, seed=1)
    with pytest.raises(InputError, match="differs in data"):
        quick(tmp_path, POSTS[1:])
    with pytest.raises(InputError, match="unfinished"):
        load(tmp_path)
    with exclusive(tmp_path / ".lock"), pytest.raises(Pool5Error, match="Another pool5 command"):
        quick(tmp_path)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path):
    quick(tmp_path / "run", variant="nb")
    with pytest.raises(InputError, match="finished run"):
        quick(tmp_path / "run")
    with pytest.raises(InputError, match="not a run folder"):
        quick(tmp_path)
    with pytest.raises(InputError, match="too few"):
        quick(tmp_path / "other", POSTS[:2])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_loop_stops_early_keeps_the_best_and_refits_for_as_long():
    trainer, network = Trainer(Config(patience=2), torch.device("cpu")), nn.Linear(1, 1)
    network.bias.requires_grad_(False)
    bias, scores, weights = network.bias.item(), iter([1, 3, 2, 3, 9]), []

    def validate():
        weights.append(network.weight.item())
        return next(scores)

    def fit(validate, value=1.0):
        batches = [{"x": np.full(1, value, np.float32)}]
        trainer.fit("stage", network, lambda rng: batches, lambda batch: network(batch["x"]).sum(), validate)

    fit(validate)
    assert (len(weights), network.weight.item(), network.bias.item()) == (4, weights[1], bias)
    planned = median_best_epochs([trainer])
    fit(None)
    assert len(trainer.curves["stage"]) == Config().epochs  # an earlier call changes nothing
    trainer = Trainer(Config(), torch.device("cpu"), "refit", planned)
    fit(None)
    assert len(trainer.curves["stage"]) == 2
    with pytest.raises(Pool5Error, match="diverged"):
        fit(None, np.nan)


def test_folds_test_every_row_once(tmp_path):
    splits = fold_splits(23, 4, 0.1, seed=0)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(23))
    assert all(sorted(np.concatenate([s.train, s.validation, s.test])) == list(range(23)) for s in splits)
    metrics = quick(tmp_path, variant="nb", folds=3).metrics
    assert (len(metrics["folds"]), metrics["test"]["counts"]["posts"]) == (3, 60)
    assert "mrr" in metrics["test"]["spread"]


def test_settings_are_typed_and_checked():
    base = CamnConfig(variant="coa")
    config = with_settings(base, {"learning-rate": "1e-2", "refit": "No", "encoder": "none", "features": "a,b"})
    assert (config.learning_rate, config.refit, config.encoder, config.features) == (0.01, False, None, ("a", "b"))
    for settings, message in [
        ({"epoch": 1}, "Did you mean epochs"),
        ({"epochs": "1.5"}, "a whole number"),
        ({"epochs": 0}, "1 or more"),
        ({"dropout": "nan"}, "a number"),
        ({"precision": "half"}, "one of auto"),
        ({"test_share": 0.95}, "no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            with_settings(base, settings)


def pictured(root, channels=4):
    grouped = {subject: [f"{subject}{i}.png" for i in range(20)] for subject in ("cat", "dog")}
    paths = grouped["cat"] + grouped["dog"]
    build_store(root, paths, {"vgg16": np.random.default_rng(0).random((40, 2, 2, channels))})
    return construct(grouped)[0]


def test_a_store_with_another_recipe_is_refused(tmp_path):
    posts = pictured(tmp_path / "first")
    pictured(tmp_path / "second", channels=8)
    quick(tmp_path / "run", posts, tmp_path / "first", epochs=1)
    with pytest.raises(InputError, match="trained on vgg16 features with shape"):
        load(tmp_path / "run", tmp_path / "second").predict(posts)


@pytest.mark.parametrize("variant", ["relevance", "coa"])
def test_the_report_shows_pictures_and_attention_and_markup_as_text(tmp_path, variant):
    store = build_store(tmp_path / "store", ["other.png"], {"vgg16": np.ones((1, 2, 2, 4))}, source=str(tmp_path))
    Image.new("RGB", (8, 8), "red").save(tmp_path / "1.png")
    key = content_hash((tmp_path / "1.png").read_bytes())
    write_shard(store.root / "vgg16", [key], np.ones((1, 2, 2, 4), np.float16))
    put_rows(store.root, catalog.with_values(store.catalog(), np.ones(1, bool), path="1.png", content_hash=key))
    markup = "<script>alert(1)</script>"
    posts = [
        post | {"post_id": f"{markup}{i}", "text": f"{markup}<b>bold", "mentions": [markup], "image": "1.png"}
        for i, post in enumerate(POSTS)
    ]
    page = (quick(tmp_path / "run", posts, store.root, variant=variant, epochs=1).folder / "report.html").read_text()
    assert "<script" not in page and "&lt;/script&gt;&lt;b&gt;bold" in page and "://" not in page
    assert all(part in page for part in ("data:image/jpeg;base64,", "<polyline", "most frequent", "repeat(2, 1fr)"))


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(pictured("store"), "posts.csv")
    (tmp_path / "small.toml").write_text('encoder = "none"\nepochs = 5\n')

    def command(line, status=0):
        result = CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    assert "pool5 import posts" in command("train camn", 2)
    assert "32 with a picture" in command("import posts posts.csv")
    assert "most frequent" in command("train camn --config small.toml --set epochs=1 --no-refit --seed 3 --device cpu")
    (run,) = (path.relative_to(tmp_path) for path in (tmp_path / "runs").iterdir())
    saved, metrics = (json.loads((run / name).read_text()) for name in ("config.json", "metrics.json"))
    assert [saved["settings"][name] for name in ("encoder", "epochs", "refit", "seed")] == [None, 1, False, 3]
    assert saved["recipes"] == manifest.recipes(tmp_path / "store")
    assert json.loads(command(f"evaluate {run} --json")) == metrics["test"]
    assert "were trained on" in command(f"evaluate {run} --data posts.csv")
    command(f"predict {run} --data posts.csv --out new/p.jsonl --top 1")
    rows = [json.loads(line) for line in (tmp_path / "new/p.jsonl").read_text().splitlines()]
    assert len(rows) == 32 and list(rows[0])[:3] == ["post_id", "users", "scores"] and len(rows[-1]["users"]) == 1
    assert "overwritten" in command(f"predict {run} --data posts.csv --out posts.csv", 2)
    assert "not a run folder" in command("evaluate store", 2)
    assert "key=value" in command("train camn --set epochs", 2)


def test_a_runs_settings_do_not_undo_another_variant(tmp_path):
    first = quick(tmp_path / "first", variant="coa", epochs=1, refit=False)
    settings = read_settings(first.folder / "config.json", Camn.configure)
    assert configure(Camn, settings) == first.model.config
    other = configure(Camn, settings | {"variant": "au-hmnn", "preset": "paper"})
    assert (other.pictures, other.test_share, other.dimension) == (False, 0.2, 8)


@pytest.mark.parametrize(
    "times", [[None] * 59 + ["2024-01-01"], ["2024-01-01"] * 60, ["2024-01-01"] + ["2024-01-02"] * 59]
)
def test_times_that_give_no_order_do_not_split_by_file_order(times):
    table = read_table("posts", [post | {"created_at": time} for post, time in zip(POSTS, times, strict=True)])
    (split,) = Camn(configure(Camn, {}), None).splits(table)
    assert split.test.min() < 40


def test_the_paper_network_asks_for_its_training_store(tmp_path):
    posts = pictured(tmp_path / "first")
    build_store(tmp_path / "second", ["new.png"], {"vgg16": np.ones((1, 2, 2, 4))})
    quick(tmp_path / "run", posts, tmp_path / "first", variant="coa", epochs=1)
    with pytest.raises(InputError, match="store that it was trained on"):
        load(tmp_path / "run", tmp_path / "second").predict(POSTS)


@pytest.mark.parametrize(
    ("dated", "settings", "said"),
    [
        (60, {}, "by time: 48 train, 6 validation from 2024-01-01T00:48:00Z, 6 test from 2024-01-01T00:54:00Z."),
        (40, {}, "6 test from 2024-01-01T00:34:00Z. 20 rows have no created_at and count as the oldest."),
        (30, {}, "at random: 48 train, 6 validation, 6 test. 30 rows have no created_at."),
        (0, {}, "at random: 48 train, 6 validation, 6 test. No row has a created_at."),
        (60, {"folds": 3}, "by time, into 3 folds; in the last: 41 train, 4 validation from 2024-01-01T00:41:00Z"),
        (60, {"folds": 3, "split": "random"}, "at random, into 3 folds; in the last: 34 train, 6 validation, 20 test."),
    ],
)
def test_the_split_is_said_and_recorded(tmp_path, capsys, dated, settings, said):
    posts = [post | {"created_at": f"2024-01-01T00:{i:02}:00Z" if i < dated else None} for i, post in enumerate(POSTS)]
    run = train("camn", posts, out=tmp_path, variant="nb", settings=settings, device="cpu")
    assert said in capsys.readouterr().err
    assert said in str(held_out(tmp_path)) and said in (tmp_path / "report.html").read_text()
    split = json.loads((tmp_path / "metrics.json").read_text())["split"]
    assert (split["kind"], split["undated"]) == ("time" if " from " in said else "random", 60 - dated)
    assert split == run.metrics["split"]


@pytest.mark.parametrize("command", ["train camn", "compare camn", "evaluate run"])
@pytest.mark.parametrize("option", ["--images-root crawl", "--missing-images mask"])
def test_options_for_binding_a_table_need_one(tmp_path, monkeypatch, command, option):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli.main, f"{command} {option}".split())
    assert result.exit_code == 2 and "apply to --data" in result.stderr


def test_only_possession_takes_vectors():
    result = CliRunner().invoke(cli.main, ["train", "cqa", "--vectors", "glove.txt"])
    assert result.exit_code == 2 and "Leave out --vectors" in result.stderr


@pytest.mark.parametrize("as_weights", [False, True])
def test_a_changed_encoder_is_refused(tmp_path, as_weights):
    folder = tiny_encoder(tmp_path / ENGLISH)
    options = {"device": "cpu", "weights": tmp_path if as_weights else None}
    settings = SMALL | {"encoder": "english" if as_weights else folder, "epochs": 1}
    train("camn", POSTS, out=tmp_path / "run", settings=settings, progress=False, **options)
    tiny_encoder(folder)  # written again with the same contents
    assert load(tmp_path / "run", **options).predict(POSTS[:1])
    tiny_encoder(folder, layers=1)
    with pytest.raises(InputError, match="not those that the run was trained with"):
        load(tmp_path / "run", **options).predict(POSTS[:1])


def test_a_checkpoint_of_another_encoder_is_not_resumed(tmp_path, monkeypatch):
    encoder = tiny_encoder(tmp_path / "encoder")
    started = interrupt(monkeypatch, "camn epoch 2")
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path / "run", encoder=encoder)
    quick(tmp_path / "run", encoder=tiny_encoder(encoder, layers=1))
    assert started.count("camn epoch 1") == 2


def test_folds_and_the_refit_embed_each_text_and_pool_each_picture_once(tmp_path, monkeypatch):
    monkeypatch.delenv("POOL5_TEXT_CACHE", raising=False)
    monkeypatch.setattr(cache, "LIMIT", 1)
    texts, pictures, embed, pool = [], [], Embedder.embed, ImageBank.pooled
    monkeypatch.setattr(Embedder, "embed", lambda s, items, *rest: texts.extend(items) or embed(s, items, *rest))
    monkeypatch.setattr(ImageBank, "pooled", lambda bank: pictures.append(len(bank.selection)) or pool(bank))
    posts = pictured(tmp_path / "store")
    quick(tmp_path / "run", posts, tmp_path / "store", encoder=tiny_encoder(tmp_path / "encoder"), epochs=1, folds=2)
    assert len(texts) == len(set(texts))
    assert sum(pictures) == len({post["image"] for post in posts if post.get("image")})


def test_a_note_that_holds_for_some_folds_names_them():
    folds = [Evaluation({}, notes=notes) for notes in (["all", "some"], ["all"], ["all", "some"])]
    assert mean_over_folds(folds).notes == ["all", "Fold 1, 3: some"]
