"""What a rerun reads again, and what it skips."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pipeline.execution.worker import Worker
from stores import FeatureStore, InputError
from stores.upkeep.remove import remove
from tests.pipeline.helpers import outcomes
from tests.pipeline.pictures import jpeg, write

ROOT = Path(__file__).parents[3]


def test_a_rerun_reads_only_what_is_new_or_changed(extract, crawl, monkeypatch):
    store = FeatureStore(extract(crawl).store)
    (old,) = store.hashes(["0.jpg"])
    before, size = (crawl / "0.jpg").stat(), 9000
    write(crawl, {"0.jpg": jpeg(0).ljust(size, b" ")})
    os.utime(crawl / "0.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    extract(crawl)
    write(crawl, {"0.jpg": jpeg(10).ljust(size, b" "), "new.jpg": jpeg(11), "repost.jpg": jpeg(1)})
    os.utime(crawl / "0.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and mtime
    opened, real = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda self, task: opened.extend(f.path for f in task.files) or real(self, task))
    summary = extract(crawl)
    assert sorted(opened) == ["0.jpg", "new.jpg", "repost.jpg"]
    assert (summary.seen, summary.unchanged, summary.new, summary.computed) == (8, 5, 3, 2)
    assert len(store.catalog()) == 8
    assert not np.array_equal(*store.features("resnet50", ["0.jpg", old]))


def test_a_moved_crawl_needs_no_network_and_a_deleted_one_deletes_nothing(extract, crawl, tmp_path):
    features = FeatureStore(extract(crawl).store).features("resnet50", ["2.jpg"])
    moved = crawl.rename(tmp_path / "moved")
    (moved / "2.jpg").unlink()
    assert extract(moved, weights=tmp_path / "no weights").computed == 0
    with pytest.raises(InputError, match="does not exist"):
        extract(crawl)
    copy = shutil.move(tmp_path / "store", tmp_path / "store elsewhere")
    np.testing.assert_array_equal(FeatureStore(copy).features("resnet50", ["2.jpg"]), features)


def test_a_new_feature_set_computes_only_itself(extract, crawl, device):
    root = Path(extract(crawl, device=device).store)
    shards = {path: path.stat().st_ino for path in root.glob("resnet50/*")}
    extract(crawl, features="vgg16", device=device)
    assert {path: path.stat().st_ino for path in root.glob("resnet50/*")} == shards
    write(crawl, {"new.jpg": jpeg(9)})
    summary = extract(crawl, features=["resnet50", "vgg16", "tags"], device=device)
    store = FeatureStore(root)
    assert [len(store.feature_set(name)) for name in ("resnet50", "vgg16", "siglip", "tags")] == [7] * 4
    assert extract(crawl, features=None).features == summary.features


def test_an_unchanged_rerun_imports_no_torch(extract, crawl, tmp_path):
    (crawl / "dead.jpg").symlink_to("nothing")
    extract(crawl, features=None)
    (tmp_path / "models.py").write_text("raise SystemExit('the user has a models module of their own')")
    script = "import sys, pipeline, stores; pipeline.extract('crawl'); stores.FeatureStore().tags(['1.jpg'])\n"
    script += "assert not {'torch', 'nvidia', 'h5py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


def test_a_run_on_part_of_a_crawl_leaves_the_other_rows(extract, crawl):
    (crawl / "dead.jpg").symlink_to("nothing")
    before = outcomes(extract(crawl, store=crawl / "store").store)
    assert outcomes(extract(crawl / "1.jpg", store=crawl / "store").store) == before
    assert outcomes(extract(f"{crawl}/**", store=crawl / "store").store) == before


def test_a_removed_image_does_not_come_back(extract, crawl):
    root = extract(crawl, features=None).store
    remove(["2.jpg"], root)
    write(crawl, {"repost.jpg": jpeg(2), "2.jpg": jpeg(2)})
    summary = extract(crawl, features=None)
    assert (summary.computed, summary.stored, summary.ignored) == (0, 5, 2)
    assert len(pd.read_parquet(Path(root, "tags"))) == 5


def test_remove_also_erases_what_a_file_held_before(extract, crawl):
    root = extract(crawl).store
    for data in (jpeg(20), jpeg(21), b"<html>gone</html>"):
        extract(write(crawl, {"0.jpg": data}), max_set_aside=1)
    extract(crawl, features="vgg16")
    assert len(remove(["0.jpg"], root).erased) == 3
    assert len(FeatureStore(root).arrays("resnet50")) == 5
