"""Tiny runs of every network, with the scores that they gave when they were written (see golden.py).

golden1/ was written by release 0.1.0, and golden2/ in run format 2. Neither ever changes.
"""

import json
import shutil
from pathlib import Path

import pytest

from models import load
from models.camn.default import constants as camn_constants
from models.cqa.default import constants as cqa_constants
from models.runs.folder import held_out
from models.tensors import load_tensors, save_tensors
from stores.errors import InputError
from tests.models.runs.golden import in_float32

HERE = Path(__file__).parent
CASES = {
    (fixture.name, name): case
    for fixture in sorted(HERE.glob("golden?"))
    for name, case in json.loads((fixture / "scores.json").read_text()).items()
}
TOLERANCE = 1e-3  # evidence and embeddings are rounded to float16


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("golden")
    for fixture in {fixture for fixture, _ in CASES}:
        shutil.unpack_archive(HERE / fixture / "runs.zip", root / fixture)
    with in_float32(), pytest.MonkeyPatch.context() as patch:
        patch.delenv("POOL5_TEXT_CACHE", raising=False)
        yield root


def opened(root, name, **options):
    return load(root / name, root / "store", device="cpu", weights=root / "weights", **options)


def assert_golden(unpacked, fixture, name):
    case = CASES[fixture, name]
    found = opened(unpacked / fixture, name).predict(case["rows"])
    for row, expected in zip(found, case["predictions"], strict=True):
        for column, value in expected.items():
            assert row[column] == pytest.approx(value, abs=TOLERANCE), column


@pytest.mark.parametrize(("fixture", "name"), CASES)
def test_a_saved_run_gives_the_scores_that_it_gave(unpacked, fixture, name):
    assert_golden(unpacked, fixture, name)


@pytest.mark.parametrize("fixture", ["golden1", "golden2"])
def test_retuned_constants_do_not_reach_a_saved_run(unpacked, fixture, monkeypatch):
    for module in (camn_constants, cqa_constants):
        defaults = module.Constants.__init__.__kwdefaults__
        for name, value in defaults.items():
            monkeypatch.setitem(defaults, name, (1,) if isinstance(value, tuple) else 1)
    monkeypatch.setattr("models.possession.probe.CUE_REACH", 1)
    assert camn_constants.Constants().half_lives == (1,)
    for model in ("camn", "cqa", "possession"):
        assert_golden(unpacked, fixture, f"{model}.default")


@pytest.mark.parametrize("model", ["camn", "cqa", "possession"])
def test_a_format_1_run_is_evaluated_and_says_that_it_is_not_calibrated(unpacked, model, caplog):
    name = f"{model}.default"
    run = opened(unpacked / "golden1", name, progress=True)
    assert "not calibrated" in caplog.text
    assert run.evaluate(CASES["golden1", name]["rows"]).reliability
    assert "Split " in str(held_out(run.folder))


def test_a_format_1_run_whose_weights_are_not_numbers_is_refused(unpacked, tmp_path):
    folder = shutil.copytree(unpacked / "golden1" / "camn.default", tmp_path / "run")
    tensors, _ = load_tensors(folder / "weights.safetensors")
    save_tensors(tensors | {"network/scale": tensors["network/scale"] * float("nan")}, folder / "weights.safetensors")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        load(folder)
