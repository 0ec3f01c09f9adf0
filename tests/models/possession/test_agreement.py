"""Several people's sheets: their agreement, their disputes, and the distribution of the labels."""

import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner

from cli import main
from models.possession.labelling import join_labels, write_candidates
from models.possession.labels import TASKS
from models.possession.summary import EXISTENCE_AND_TYPE, agreements
from stores.errors import InputError
from stores.tables import read_table, write_rows
from tests.models.possession.test_labelling import save

POSTS = [{"post_id": f"n{number}", "text": f"my bike {number}"} for number in range(5)]
OWNS = {"existence": "yes", "type": "alienable", "before": "yes"}
RENTS = {"existence": "yes", "type": "control", "before": "yes"}
NEVER = {"existence": "never"}


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def sheets(tmp_path, monkeypatch):
    """They agree on pairs 0 and 1, differ on the type of 2 and the existence of 3, and only one has done 4."""
    monkeypatch.chdir(tmp_path)
    write_candidates(POSTS, "empty.csv")
    people = {"ann.csv": [OWNS, NEVER, OWNS, OWNS, NEVER], "bob.csv": [OWNS, NEVER, RENTS, NEVER, {}]}
    for name, labels in people.items():
        save(name, [row | change for row, change in zip(read("empty.csv"), labels, strict=True)])
    return list(people)


def labels_in(path):
    table = read_table("pairs", path)
    return list(zip(table.ids, table["existence"], table["type"], table["before"], strict=True))


def test_agreement_by_hand(sheets):
    found = {row.task: (row.pairs, row.observed, row.kappa) for row in join_labels(sheets, POSTS).agreement}
    assert found == {
        EXISTENCE_AND_TYPE: (4, 0.5, pytest.approx((8 - 5) / (16 - 5))),
        "existence": (4, 0.75, 0.5),
        "type": (2, 0.5, 0),
        "before": (2, 1, None),
    }


def test_kappa_is_scikit_learns():
    from sklearn.metrics import cohen_kappa_score

    rng = np.random.default_rng(0)
    for _ in range(10):
        choices = [rng.choice(TASKS["existence"], 30, p=rng.dirichlet([3, 3, 3])).tolist() for _ in "ab"]
        sheets = {
            name: {str(pair): dict.fromkeys(TASKS) | {"existence": label} for pair, label in enumerate(labels)}
            for name, labels in zip("ab", choices, strict=True)
        }
        assert agreements(sheets)[-1].kappa == pytest.approx(cohen_kappa_score(*choices))


def test_a_disputed_label_is_left_empty_whatever_the_order_of_the_sheets(sheets):
    for name, order in (("one.jsonl", sheets), ("other.jsonl", sheets[::-1])):
        assert join_labels(order, POSTS, name).disputed == 2
        assert labels_in(name) == [
            ("n0", "yes", "alienable", "yes"),
            ("n1", "never", None, None),
            ("n2", "yes", None, "yes"),
            ("n4", "never", None, None),
        ]


@pytest.mark.parametrize(("ruling", "expected"), [("yes", ("yes", "alienable", "yes")), ("unk", ("unk", None, None))])
def test_disputes_go_out_as_a_sheet_and_come_back_settled(sheets, ruling, expected):
    before = join_labels(sheets, POSTS, disputes="disputes.csv")
    rented, doubted = read("disputes.csv")
    assert doubted["dispute"] == "existence: yes (ann.csv), never (bob.csv)"
    save("settled.csv", [rented | {"type": "control"}, doubted | {"existence": ruling}])
    after = join_labels(sheets, POSTS, "pairs.jsonl", settled="settled.csv")
    assert labels_in("pairs.jsonl")[2:4] == [("n2", "yes", "control", "yes"), ("n3", *expected)]
    assert (after.disputed, after.agreement) == (0, before.agreement)
    with pytest.raises(InputError, match="may hold labels"):
        join_labels(sheets, POSTS, disputes="disputes.csv")


def test_the_distribution_is_given_for_each_kind_and_for_a_pairs_table(sheets):
    summary = join_labels(sheets[1:], POSTS, "pairs.parquet")
    assert summary.distribution["all"]["existence"] == {"yes": 2, "never": 2, "unk": 0}
    assert summary.distribution["control"]["before"] == {"yes": 1, "no": 0}
    assert summary.distribution["never"]["before"] == {"yes": 0, "no": 0}
    assert join_labels([], "pairs.parquet") == summary


def test_the_command_prints_both_tables_and_how_to_settle(sheets):
    write_rows(POSTS, "posts.jsonl")
    command = ["labels", *sheets, "--data", "posts.jsonl"]
    text = " ".join(CliRunner().invoke(main, [*command, "--out", "pairs.jsonl"]).output.split())
    assert "existence never 2 (50.0%)" in text
    assert "ann.csv, bob.csv existence 4 75.0% 0.50" in text
    assert "disagree on 2 pairs" in text
    assert json.loads(CliRunner().invoke(main, [*command, "--json"]).output)["disputed"] == 2
