"""The record of runs, `--dry-run`, `--shard` and the log."""

import json
import re

import pytest

import pipeline
from pipeline.execution import disk_space
from pipeline.execution.ledger import RowRecorder
from stores import FeatureStore, Pool5Error
from stores.files import exclusive
from stores.upkeep.export import export
from stores.upkeep.status import status
from tests.pipeline.helpers import command, everything
from tests.pipeline.pictures import jpeg, write


def test_a_row_keeps_the_run_that_first_saw_its_content(extract, crawl):
    first = extract(crawl)
    second = extract(write(crawl, {"0.jpg": jpeg(0), "1.jpg": jpeg(7), "new.jpg": jpeg(2)}), features="vgg16")
    rows = {row["path"]: row for row in FeatureStore(first.store).catalog().to_pylist()}
    assert {path for path, row in rows.items() if row["run"] == second.run} == {"1.jpg", "new.jpg"}
    assert rows["0.jpg"]["first_seen"] == rows["2.jpg"]["first_seen"] < rows["1.jpg"]["first_seen"]
    listed = [
        (run["id"], run["inputs"], run["stored"], run["counts"]["computed"]) for run in status(first.store)["runs"]
    ]
    assert listed == [(first.run, [str(crawl)], 5, 6), (second.run, [str(crawl)], 2, 6)]
    assert second.run in command("status", "--store", first.store).stdout


def test_a_retry_continues_the_run_so_that_its_export_is_whole(extract, crawl, tmp_path, monkeypatch):
    def interrupt(recorder, sources):
        recorder.flush()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowRecorder, "finish", interrupt)
        extract(crawl)
    assert [run["outcome"] for run in status(tmp_path / "store")["runs"]] == ["unfinished"]
    with pytest.raises(Pool5Error, match="would not be whole"):
        export(tmp_path / "out", tmp_path / "store", run="last")
    with pytest.raises(pipeline.TooManySetAside):
        extract(write(crawl, {"bad.jpg": b"junk"}))
    root = extract(write(crawl, {"bad.jpg": jpeg(7)})).store
    assert export(tmp_path / "out", root, run="last").rows == 7 and len(status(root)["runs"]) == 1
    extract(crawl)
    assert "No stored file was new" in str(export(tmp_path / "out", root, run="last"))


def test_a_dry_run_gives_the_counts_and_the_disk_and_changes_nothing(extract, crawl, tmp_path):
    write(crawl, {"copy.jpg": jpeg(0), "notes.txt": b"text"})
    planned = extract(crawl, dry_run=True)
    assert not (tmp_path / "store").exists()
    done = extract(crawl)
    assert (planned.seen, planned.new, planned.to_compute, planned.exact) == (done.seen, done.new, done.computed, True)
    assert 6 * 200_704 < planned.bytes_needed < 6 * 203_000
    before = everything(tmp_path / "store")
    write(crawl, {"7.jpg": jpeg(7), "again.jpg": jpeg(1)})
    arguments = "extract", "--images", crawl, "--store", done.store, "--dry-run", "--json"
    with exclusive(tmp_path / "store/.lock"):
        planned = json.loads(command(*arguments).stdout)
    assert (planned["unchanged"], planned["new"], planned["to_compute"]) == (8, 2, 1)
    assert everything(tmp_path / "store") == before


def test_a_dry_run_samples_a_large_crawl(extract, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_space, "SAMPLE_FILES", 20)
    monkeypatch.setattr(disk_space, "SAMPLE_TASK_IMAGES", 5)
    crawl = write(tmp_path / "crawl", {f"{n}.jpg": jpeg(0) + b"%03d" % n for n in range(100)})
    planned = extract(crawl, dry_run=True)
    assert (planned.to_compute, planned.exact) == (100, False) and "about 100 images" in str(planned)


def test_a_shard_with_no_picture_is_no_failure(extract, tmp_path):
    crawl = write(tmp_path / "crawl", {"0.jpg": jpeg(0)})
    assert sorted(extract(crawl, store=tmp_path / str(n), shard=(n, 2)).stored for n in range(2)) == [0, 1]


def test_a_busy_store_the_version_and_times_in_a_log(extract, crawl, tmp_path, tiny_weights):
    arguments = "extract", "--images", crawl, "--store", tmp_path / "store", "--weights", tiny_weights
    log = command(*arguments, "--features", "resnet50").stderr.splitlines()
    assert log and all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ", line) for line in log)
    with exclusive(tmp_path / "store/.lock"):
        assert command(*arguments).exit_code == command("compact", "--store", tmp_path / "store").exit_code == 75
    assert re.fullmatch(r"pool5, version \d+\.\d+\.\d+\n", command("--version").stdout)
