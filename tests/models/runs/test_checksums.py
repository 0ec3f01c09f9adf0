import json
import shutil

import pytest
from click.testing import CliRunner

import cli
from models import load, train
from models.runs.folder import held_out
from stores.errors import InputError
from stores.tables import write_rows

POSTS = [{"post_id": i, "author": "a", "text": f"word{i % 2} @u{i % 2}"} for i in range(30)]
CHECKED = ["config.json", "vocabulary.json", "weights.safetensors", "metrics.json"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("camn", POSTS, out=tmp_path_factory.mktemp("run"), variant="nb", device="cpu", progress=False).folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("name", CHECKED)
@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.95])
def test_one_changed_bit_is_refused(folder, name, share):
    data = bytearray((folder / name).read_bytes())
    data[int(share * len(data))] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load(folder)


@pytest.mark.parametrize("name", ["checksums.json", "weights.safetensors", "config.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load(folder)


def test_the_report_and_the_test_predictions_may_be_deleted(folder):
    (folder / "report.html").unlink()
    (folder / "test_predictions.parquet").unlink()
    assert load(folder).predict(POSTS) and held_out(folder).metrics


@pytest.mark.parametrize(("number", "message"), [(1, "is damaged"), (3, "later release")])
def test_another_format_number_is_refused(folder, number, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pool5_run": number}))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_predict_writes_nothing_from_damaged_weights(folder, tmp_path):
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + b"\xff" * 64)
    write_rows(POSTS, tmp_path / "posts.csv")
    command = ["predict", folder, "--data", tmp_path / "posts.csv", "--out", tmp_path / "out.jsonl"]
    result = CliRunner().invoke(cli.main, [*map(str, command)])
    assert result.exit_code == 2 and "Restore it" in result.stderr
    assert not (tmp_path / "out.jsonl").exists()
