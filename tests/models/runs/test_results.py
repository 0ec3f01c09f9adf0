"""Intervals, the verdict, and what the terminal and the report show."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import binom

import cli
from models import train
from models.metrics import Ratio
from models.runs import intervals
from models.runs.intervals import with_intervals
from models.runs.results import MODEL, Evaluation, mean_over_folds
from stores.tables import write_rows


def judged(**metrics):
    """Each metric is the rows that the model and each baseline got right."""
    ratios = {}
    for metric, scorers in metrics.items():
        for name, right in zip((MODEL, "weak", "strong"), scorers, strict=True):
            ratios.setdefault(name, {})[metric] = Ratio(right, np.ones(len(right)))
    evaluation = Evaluation.of(ratios)
    evaluation.counts = {"rows": len(right)}
    evaluation.headlines = dict.fromkeys(metrics, "rows")
    return evaluation


def right(*counts, rows=400):
    return [np.arange(rows) < count for count in counts]


@pytest.mark.parametrize("cells", [intervals.CELLS_AT_ONCE, 120_000])
def test_the_interval_of_a_share_is_the_binomial_one(monkeypatch, cells):
    monkeypatch.setattr(intervals, "CELLS_AT_ONCE", cells)
    found = with_intervals(judged(share=right(120, 0, 0))).intervals["share"]
    assert found == pytest.approx(np.array(binom.interval(0.95, 400, 0.3)) / 400, abs=0.006)


def test_the_difference_is_from_the_best_baseline_on_the_same_rows():
    result = with_intervals(judged(share=right(208, 100, 200)))
    found = result.differences["share"]
    assert (found["baseline"], found["difference"]) == ("strong", pytest.approx(0.02))
    assert result.intervals["share"][0] < 0.5  # unpaired, the two could not be told apart
    assert found["interval"] == pytest.approx(np.array(binom.interval(0.95, 400, 0.02)) / 400, abs=0.003)


def test_the_interval_over_folds_is_that_of_their_mean():
    folds = [judged(share=right(count, 0, 0, rows=200)) for count in (50, 70)]
    found = with_intervals(mean_over_folds(folds)).intervals["share"]
    assert found == pytest.approx(np.array(binom.interval(0.95, 400, 0.3)) / 400, abs=0.006)


@pytest.mark.parametrize(
    ("metrics", "sentence"),
    [
        ({"a": right(300, 0, 200), "b": right(300, 0, 0)}, "The model beats its best baseline on a and b."),
        ({"a": right(10_008, 0, 10_000, rows=20_000)}, "The model cannot be told apart from its best baseline on a."),
        ({"a": right(100, 0, 200)}, "The model loses to its best baseline on a."),
        ({"a": right(9, 0, 0, rows=9)}, "The model has too few rows to be compared with its best baseline on a."),
        (
            {"a": right(201, 0, 200), "b": right(100, 0, 200), "c": right(300, 0, 200)},
            "The model beats its best baseline on c; loses to it on b; and cannot be told apart from it on a.",
        ),
    ],
)
def test_the_terminal_leads_with_the_verdict(metrics, sentence):
    assert str(with_intervals(judged(**metrics))).splitlines()[0] == sentence


def forum(count):
    names = [f"<rare{i}" if i % 20 == 0 else "Cats" if i % 5 else "Dogs" for i in range(count)]
    return [{"question_id": i, "text": "help", "categories": [name]} for i, name in enumerate(names)]


@pytest.fixture(scope="module")
def losing(tmp_path_factory):
    options = {"variant": "random", "settings": {"folds": 2}, "device": "cpu", "progress": False}
    return train("cqa", forum(300), out=tmp_path_factory.mktemp("run"), **options)


def test_the_report_bolds_the_winner_and_plots_reliability(losing):
    page = (losing.folder / "report.html").read_text()
    assert page.index("The model loses to its best baseline on micro_f1 and exact_match.") < page.index("<table")
    own, baseline = re.findall(r"<tr><th>macro_f1.*?<tr><th>top1</th><td>(.*?)</td><td>(.*?)</td>", page)[0]
    assert "<b>" in baseline and "<b>" not in own
    assert "categories: true rate by stated probability" in page and "<circle" in page


def test_each_category_has_results_and_the_dropped_are_named(losing):
    test, page = losing.metrics["test"], (losing.folder / "report.html").read_text()
    cats, dogs = test["categories"]["Cats"], test["categories"]["Dogs"]
    assert (cats["true"], dogs["true"], cats["assigned"] + dogs["assigned"]) == (240, 45, 285)
    assert (dogs["precision"], dogs["recall"]) == (dogs["right"] / dogs["assigned"], dogs["right"] / 45)
    assert test["dropped"] and set(test["dropped"]) <= {f"<rare{i}" for i in range(0, 300, 20)}
    assert all(name.replace("<", "&lt;") in page for name in test["dropped"]) and "<rare" not in page
    assert f"<tr><th>Dogs</th><td>45</td><td>{dogs['assigned']}</td>" in page


def test_evaluate_gives_the_same_parts_for_new_rows(losing, tmp_path):
    write_rows(forum(400)[300:], tmp_path / "new.csv")
    command = ["evaluate", str(losing.folder), "--data", str(tmp_path / "new.csv")]
    said = CliRunner().invoke(cli.main, command, catch_exceptions=False).stdout
    assert said.startswith("The model loses") and "dropped as too rare to learn: <rare" in said
    assert re.search(r"^micro_f1 +0\.\d+ \[0\.\d+, 0\.\d+\] +0\.842 most frequent +-0\.\d+ \[.*\] +95$", said, re.M)
    assert re.search(r"^Dogs +15 ", said, re.M)
    found = json.loads(CliRunner().invoke(cli.main, [*command, "--json"]).stdout)
    assert found.keys() == losing.metrics["test"].keys() and found["intervals"].keys() == found["metrics"].keys()


def test_the_pairs_of_one_post_are_resampled_together(tmp_path):
    def width(things):
        rng = np.random.default_rng(0)
        rows = [
            {"post_id": i, "text": f"w{i % 2} n{i} bike van mug wig", "possessee": thing, "existence": label}
            for i, label in enumerate(rng.choice(["yes", "never"], 100))
            for thing in things
        ]
        options = {"variant": "logistic", "settings": {"folds": 2}, "device": "cpu", "progress": False}
        test = train("possession", rows, out=tmp_path / things[-1], **options).metrics["test"]
        return np.diff(test["intervals"]["existence/macro(yes+never)/f1"])[0]

    assert width(["bike", "van", "mug", "wig"]) == pytest.approx(width(["bike"]), rel=0.2)
