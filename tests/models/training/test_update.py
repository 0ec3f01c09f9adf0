"""What `update` does for every model, and `--exclude`. The models' own tests cover what they take in."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import cli
from models import load, train, update
from models.camn.model import Camn
from models.runs.folder import held_out
from stores import InputError, parquet
from stores.tables import import_table, write_rows
from stores.upkeep.remove import remove
from tests.models.camn.conftest import World

FORMAT_1 = Path(__file__).parents[1] / "runs" / "format1"
QUIET = {"device": "cpu", "progress": False}


def posts(numbers, user=None):
    return [{"post_id": n, "author": "a", "text": f"{user or f'word{n % 2}'} @{user or f'u{n % 2}'}"} for n in numbers]


OLD, NEW = posts(range(30)), posts(range(29, 45), "newcomer")
DRAFT = [{"post_id": "draft", "author": "a", "text": "newcomer"}]


def pool5(*words, status=0):
    result = CliRunner().invoke(cli.main, [*map(str, words)])
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bayes():
    """It can only be trained again."""
    return train("camn", OLD, out="old", variant="nb", settings={"min_count": 1}, **QUIET)


def test_a_model_that_cannot_be_updated_is_trained_again_on_all_rows(bayes):
    before = {path: path.read_bytes() for path in bayes.folder.iterdir()}
    updated = bayes.update(NEW[:5]).update(NEW[5:], "new")
    whole = train("camn", OLD[:29] + NEW, variant="nb", settings={"min_count": 1}, **QUIET)
    assert load("new").predict(DRAFT) == whole.predict(DRAFT) and whole.predict(DRAFT)[0]["users"][0] == "newcomer"
    assert [entry["rows"] for entry in updated.metrics["updates"]] == [5, 11] and not updated.train_due
    assert before == {path: path.read_bytes() for path in bayes.folder.iterdir()}
    with pytest.raises(InputError, match="holds a finished run"):
        bayes.update(NEW, bayes.folder)


def test_kept_rows_have_a_checksum(bayes):
    parquet.write(bayes.folder / "rows.parquet", parquet.read(bayes.folder / "rows.parquet")[:20])
    with pytest.raises(InputError, match=r"rows\.parquet is damaged"):
        bayes.update(NEW)


def test_a_run_that_has_not_kept_its_rows_takes_them_from_elsewhere(bayes):
    (bayes.folder / "rows.parquet").unlink()
    import_table("posts", OLD[:10])
    with pytest.raises(InputError, match="--earlier FILE"):
        bayes.update(NEW[1:])
    with pytest.raises(InputError, match="none of the rows"):
        bayes.update(NEW[1:], earlier=posts([99]))
    found = [bayes.update(NEW[1:], earlier=OLD), bayes.update(OLD + NEW[1:])]
    import_table("posts", OLD)
    found.append(bayes.update(NEW[1:]))
    assert [run.metrics["rows"]["all"] for run in found] == [45] * 3


def test_training_again_leaves_out_removed_pictures_and_names_missing_ones(tmp_path):
    world = World(tmp_path)
    run = world.train("lstm-cnn", epochs=1)
    gone = parquet.read(run.folder / "rows.parquet")["image_hash"][0].as_py()
    remove([gone], world.store)
    updated = run.update(world.new_posts)
    assert updated.metrics["rows"]["with a picture"] == len(world.posts + world.new_posts) - 1
    assert gone not in parquet.read(updated.folder / "rows.parquet")["image_hash"].to_pylist()
    import_table("posts", OLD, "other")
    with pytest.raises(InputError, match=r"lacks (\d+) of its \1 pictures"):
        run.update(NEW, store="other")


@pytest.fixture
def in_place(monkeypatch):
    """Every CAMN variant takes rows in, changes nothing, and wants a `train` when it meets the newcomer."""
    monkeypatch.setattr(Camn, "can_update", True)
    monkeypatch.setattr(Camn, "update", lambda _, table: ["Someone is new."] * (["newcomer"] in table["mentions"]))


def test_a_new_reason_to_train_keeps_the_earlier_ones(in_place, bayes, monkeypatch):
    reasons = iter([["Boats are new.", "It has 1,200 rows."], ["Planes are new.", "It has 1,300 rows."]])
    monkeypatch.setattr(Camn, "update", lambda *_: next(reasons))
    assert bayes.update(NEW).update(NEW).train_due == ["Boats are new.", "It has 1,300 rows.", "Planes are new."]


def test_an_update_in_place_is_a_whole_run_that_remembers_why_a_train_is_due(in_place, bayes):
    write_rows(NEW, "new.csv")
    assert "A full `train` is due:\n  Someone is new." in pool5("update", "old", "--data", "new.csv", "--out", "first")
    second = load(update("first", posts([50]), **QUIET).folder)
    assert second.train_due == ["Someone is new."] and not Path("old/rows.parquet").exists()
    assert second.evaluate(NEW + posts([51])).counts["rows seen in training"] == len(NEW)
    assert "updated since" in str(held_out(second.folder))


def test_a_bad_new_row_is_named_by_its_own_line():
    rows = [
        {"post_id": n, "text": f"{n} hat", "possessee": "hat", "existence": ["yes", "never"][n % 2]} for n in range(30)
    ]
    run = train(
        "possession",
        [row | {"fold": n % 3} for n, row in enumerate(rows[:24])],
        variant="logistic",
        settings={"folds": 3},
        **QUIET,
    )
    write_rows([rows[24], rows[25] | {"existence": "perhaps"}], "new.csv")
    with pytest.raises(InputError, match=r"new\.csv, line 3"):
        run.update("new.csv")
    assert run.update(rows[24:]).metrics["rows"]["in the saved model"] == 30


@pytest.mark.parametrize("model", ["camn", "cqa", "possession"])
def test_a_format_1_run_asks_for_its_rows(model):
    write_rows([{"post_id": "x", "question_id": "x", "author": "a", "text": "my hat"}], "new.csv")
    assert "--earlier FILE" in pool5("update", FORMAT_1 / model, "--data", "new.csv", status=2)
    assert not Path("runs").exists()


def test_excluded_users_are_named_as_in_a_table(bayes):
    assert bayes.predict(DRAFT, exclude="@U0")[0]["users"] == ["u1"]
    write_rows(DRAFT, "drafts.csv")
    Path("left.txt").write_text("\ufeff@U1\r\n")
    command = ["predict", "old", "--data", "drafts.csv", "--out", "out.jsonl"]
    for options, users in [(["--exclude", "x, U0"], ["u1"]), (["--exclude-file", "left.txt"], ["u0"])]:
        pool5(*command, *options)
        assert json.loads(Path("out.jsonl").read_text())["users"] == users
    with pytest.raises(InputError, match="no one to exclude"):
        load(FORMAT_1 / "possession").predict(DRAFT, exclude=["u0"])
