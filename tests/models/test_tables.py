"""Another platform's export, through the commands and all three models."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner

import cli
from models import train
from models.cqa.text import clean
from models.possession.finder import Finder
from models.possession.pairs import find_pairs
from models.text.words import strip_handles, words
from stores.errors import InputError
from stores.tables import import_table, read_table
from tests.models.builders import tiny_encoder

MAPPING = "--column post_id=id --column text=body --column created_at=timestamp"


def pool5(line, status=0):
    result = CliRunner().invoke(cli.main, line.split())
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("imports", [False, True])
def test_a_run_remembers_its_columns(tmp_path, monkeypatch, imports):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"id": i, "author": "a", "body": f"café {i % 2} @u{i % 2}", "timestamp": f"2024-01-01T00:{i:02}", "likes": 1}
        for i in range(40)
    ]
    pd.DataFrame(rows).to_csv("export.csv", index=False, encoding="cp1252")
    pd.DataFrame(rows).drop(columns="timestamp").to_excel("drafts.xlsx", index=False)
    command = "import posts export.csv" if imports else "train camn --variant nb --folds 2 --out run --data export.csv"
    assert "--column created_at=timestamp" in pool5(f"{command} --encoding cp1252 {MAPPING.rsplit(' ', 2)[0]}", 2)
    assert "Ignored columns of export.csv: 'likes'" in pool5(f"{command} --encoding cp1252 {MAPPING}")
    if imports:
        assert "apply to --data" in pool5(f"train camn {MAPPING}", 2)
        pool5("train camn --variant nb --folds 2 --out run")
    assert "Split by time, into 2 folds" in pool5("evaluate run")
    assert "training used" not in pool5("evaluate run --data export.csv --encoding cp1252")
    assert "no column named created_at, which training used" in pool5("evaluate run --data drafts.xlsx")
    assert "training used" not in pool5("predict run --data drafts.xlsx --out p.jsonl")  # CAMN reads no draft's time
    assert [json.loads(line)["post_id"] for line in (tmp_path / "p.jsonl").open()] == [str(i) for i in range(40)]


def test_candidates_and_labels_take_the_same_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "posts.csv").write_text("id,body\n1,I sold my bike at the café\n", "cp1252")
    options = "--data posts.csv --column post_id=id --column text=body --encoding cp1252"
    pool5(f"candidates {options} --out sheet.csv")
    pd.read_csv("sheet.csv").assign(existence="never").to_csv("excel.csv", encoding="cp1252")
    assert "Save it as CSV UTF-8" in pool5(f"labels excel.csv {options} --out pairs.jsonl", 2)
    pd.read_csv("sheet.csv").assign(existence="never").to_csv("filled.csv")
    assert "Wrote 1 labelled" in pool5(f"labels filled.csv {options} --out pairs.jsonl")


def test_a_missing_twitter_picture_says_which_name_is_expected(tmp_path):
    tweet = {"id": 1, "text": "x", "user": {"screen_name": "a"}, "entities": {"media": [{"media_url": "/AbC.jpg"}]}}
    (tmp_path / "t.jsonl").write_text(json.dumps(tweet))
    with pytest.raises(InputError, match=r"file name in its URL.*gallery-dl"):
        import_table("posts", tmp_path / "t.jsonl", tmp_path / "store", format="twitter")


def test_possession_reads_html_as_its_plain_text(tmp_path):
    plain = [f"I'm {'selling' if i % 2 else 'wanting'} my #bike, number {i}" for i in range(20)]
    marked = [
        '<p class="bike">' + text.replace("'", "&#39;").replace("bike", "<span>bike</span>") + "</p>" for text in plain
    ]
    (span,) = find_pairs(read_table("pairs", [{"post_id": 1, "text": marked[0]}]), Finder()).spans
    assert (span.text, span.start) == ("bike", marked[0].index("bike<"))

    def rows(texts):
        return [{"post_id": i, "text": text, "possessee": "bike"} for i, text in enumerate(texts)]

    labelled = [row | {"existence": ["never", "yes"][i % 2]} for i, row in enumerate(rows(marked))]
    settings = {"encoder": tiny_encoder(tmp_path / "encoder"), "refit": False}
    run = train("possession", labelled, out=tmp_path / "run", settings=settings, device="cpu", progress=False)
    first, second = ([row["prob_existence_yes"] for row in run.predict(rows(texts))] for texts in (plain, marked))
    assert first == pytest.approx(second, abs=0.01)


@pytest.mark.parametrize("read", [clean, strip_handles, lambda text: " ".join(words(text))])
def test_a_huge_character_number_ends_nothing(read):
    assert read(f"a &#{'1' * 4400} b").replace("\ufffd ", "") == "a b"
