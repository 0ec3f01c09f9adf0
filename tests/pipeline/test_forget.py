"""`forget`: which rows and features go, and which stay."""

import json
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from pipeline.execution.ledger import RowRecorder
from pipeline.forget import forget
from pipeline.remove import remove
from stores import Busy, FeatureStore, InputError, Pool5Error, manifest
from stores.tables import import_table
from stores.upkeep.status import status
from stores.upkeep.verify import verify
from tests.pipeline.helpers import KEYS, command, everything, held
from tests.pipeline.inputs.containers import plain_tar
from tests.pipeline.pictures import jpeg, write


@pytest.fixture
def root(extract, crawl, tmp_path):
    """Pictures 0 to 5 in one source, and 5 and 6 in another."""
    extract(crawl)
    root = Path(extract(write(tmp_path / "crawl2", {"5.jpg": jpeg(5), "6.jpg": jpeg(6)})).store)
    yield root
    assert verify(root).problems == []


def test_a_source_goes_but_for_what_others_name_and_nothing_is_banned(root, extract, crawl):
    before, size = everything(root), status(root)["feature_sets"]["resnet50"]["bytes"]
    arguments = "forget", "--source", crawl, "--store", root, "--json"
    planned = json.loads(command(*arguments, "--dry-run").stdout)
    assert everything(root) == before and (planned["rows"], planned["images"]) == (6, 5)
    assert json.loads(command(*arguments).stdout) == planned | {"dry_run": False}
    assert held(root) == [5, 6]
    assert size - status(root)["feature_sets"]["resnet50"]["bytes"] == pytest.approx(planned["bytes"], rel=0.02)
    assert extract(crawl).computed == 5


def test_a_table_keeps_its_pictures_until_it_lets_go(root, crawl):
    posts = [{"post_id": str(n), "author": "a", "text": "hi", "image": f"{n}.jpg"} for n in (1, 2)]
    import_table("posts", posts, root, images_root=crawl)
    assert forget(root, source=crawl).kept_for_tables == 2 and held(root) == [1, 2, 5, 6]
    assert verify(root).problems == [] and np.any(FeatureStore(root).features("resnet50", KEYS[1:3]))
    shutil.rmtree(crawl)
    remove("2.jpg", root)
    assert forget(root, before="2001-01-01").images == 0 and held(root) == [1, 5, 6]
    import_table("posts", [{"post_id": "1", "author": "a", "text": "hi"}], root, replace=True)
    assert forget(root, before="2001-01-01").images == 1 and held(root) == [5, 6]


def test_a_date_also_frees_what_overwritten_files_held(root, extract, crawl, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2090, 1, day, tzinfo=UTC)

    monkeypatch.setattr(sys.modules["pipeline.extract"], "datetime", Later)
    for day in 1, 2:
        extract(write(crawl, {"1.jpg": jpeg(6 + day)}))
    assert forget(root, before="2090-01-01", source=crawl).images == 5 and held(root) == [5, 6, 7, 8]
    assert forget(root, before="2 Jan 2090").rows == 2 and held(root) == [8]
    assert FeatureStore(root).catalog(["path", "earlier"]).to_pylist() == [{"path": "1.jpg", "earlier": None}]


def test_missing_files_go_unless_their_whole_source_may_be_unmounted(root, crawl, tmp_path):
    (crawl / "1.jpg").unlink()
    shutil.rmtree(tmp_path / "crawl2")
    result = forget(root, missing=True)
    assert held(root) == [0, 2, 3, 4, 5, 6] and result.in_doubt == [f"{tmp_path}/crawl2"]
    assert "name it with --source" in str(result)
    assert forget(root, missing=True, source=tmp_path).rows == 0
    assert forget(root, missing=True, source=tmp_path / "crawl2").rows == 2 and held(root) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("named_by", ["a parent", "a list"])
def test_a_disk_inside_a_source_may_be_unmounted(named_by, extract, tmp_path):
    crawl = write(tmp_path / "data", {"0.jpg": jpeg(0), "disk/1.jpg": jpeg(1), "disk/a/2.jpg": jpeg(2)})
    write(tmp_path / "lists", {"all.txt": "\n".join(map(str, crawl.rglob("*.jpg"))).encode()})
    root = extract(crawl if named_by == "a parent" else tmp_path / "lists/all.txt").store
    (crawl / "disk").rename(tmp_path / "away")
    (crawl / "disk").mkdir()
    result = forget(root, missing=True)
    assert result.rows == 0 and result.in_doubt[0] == f"{crawl}/disk"


def test_the_features_of_a_killed_run_can_be_forgotten(root, extract, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RowRecorder, "flush", lambda _: 1 / 0)
        extract([write(tmp_path / name, {"new.jpg": jpeg(n)}) for n, name in [(7, "one"), (8, "two")]])
    assert forget(root, source=tmp_path / "one").images == 1 and held(root) == [*range(7), 8]
    forget(root, before="2099-01-01")
    assert held(root) == [] and not list(root.glob(".*/*.paths"))


def test_missing_remote_files_and_archives(extract, tmp_path):
    files = {"0.jpg": jpeg(0), "a/1.jpg": jpeg(1), "a.tar": plain_tar({"2.jpg": jpeg(2)})}
    crawl = write(tmp_path / "far", files | {"b.tar": plain_tar({"3.jpg": jpeg(3)})})
    root = extract(f"file://{crawl}").store
    shutil.rmtree(crawl / "a")
    (crawl / "b.tar").unlink()
    assert forget(root, missing=True).rows == 2 and held(root) == [0, 2]


def test_forgotten_members_of_an_archive_can_come_back(extract, tmp_path):
    crawl = write(tmp_path / "tars", {"a.tar": plain_tar({"x/0.jpg": jpeg(0), "y/1.jpg": jpeg(1)})})
    root = extract(crawl).store
    assert forget(root, source=crawl / "a.tar/x").rows == 1 and held(root) == [1]
    assert extract(crawl).computed == 1


def test_a_removal_outlasts_its_row(root, extract, crawl):
    remove("1.jpg", root)
    forget(root, source=crawl)
    extract(crawl)
    assert held(root) == [0, 2, 3, 4, 5, 6]


def test_mistakes_change_nothing(root, crawl, tmp_path):
    for options, message in [
        ({}, "Say what to forget"),
        ({"source": ""}, "is empty"),
        ({"before": ""}, "is empty"),
        ({"source": [crawl, tmp_path / "craw"]}, "no rows from .*craw"),
        ({"before": "01/02/2099"}, "day or the month"),
        ({"before": "30"}, "not a date"),
    ]:
        with pytest.raises(InputError, match=message):
            forget(root, **options)
    (root / "resnet50").rename(tmp_path / "unmounted")
    with pytest.raises(Pool5Error, match="Mount it"):
        forget(root, source=crawl)
    (tmp_path / "unmounted").rename(root / "resnet50")
    assert len(FeatureStore(root).catalog()) == 8 and held(root) == list(range(7))


def test_an_import_notices_that_its_pictures_were_freed_under_it(root, crawl, monkeypatch):
    monkeypatch.setattr(manifest, "create", lambda _: forget(root, source=crawl))  # it comes after the binding
    with pytest.raises(Busy, match="Nothing was imported"):
        import_table(
            "posts", [{"post_id": "1", "author": "a", "text": "hi", "image": "1.jpg"}], root, images_root=crawl
        )
