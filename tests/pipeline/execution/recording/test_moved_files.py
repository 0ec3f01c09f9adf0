"""Catalog rows follow files that have moved, and stay where they are for reposts."""

import shutil

import pytest

from pipeline.forget import forget
from pipeline.merge import merge
from stores import FeatureStore
from stores.keys import content_hash
from stores.tables import import_table
from stores.upkeep.verify import verify
from tests.pipeline.inputs.containers import plain_tar
from tests.pipeline.pictures import jpeg, write

FILES = {
    "0.jpg": jpeg(0),
    "a/1.jpg": jpeg(1),
    "a/1.txt": b"one",
    "b.tar": plain_tar({"2.jpg": jpeg(2), "2.txt": b"two"}),
}
POSTS = [{"post_id": "1", "author": "ann", "text": "hi", "image": "1.jpg"}]


def rows_of(store):
    rows = FeatureStore(store).catalog().to_pylist()
    by_path = {f"{row['source']}/{row['path']}": row for row in rows}
    assert len(rows) == len(by_path)
    return by_path


@pytest.mark.parametrize("way", ["renamed", "copied and deleted", "emptied", "named by its parent", "from a URL"])
def test_rows_follow_a_crawl_that_moved(way, extract, tmp_path):
    old, new = write(tmp_path / "öld", FILES | {"gone.jpg": jpeg(3)}), tmp_path / "archive/new"
    first = extract(f"file://{old}" if "URL" in way else old)
    (old / "gone.jpg").unlink()
    if way == "copied and deleted":
        write(new, FILES)
        shutil.rmtree(old)
    else:
        new.parent.mkdir()
        old.rename(new)
    if way == "emptied":
        old.mkdir()
    summary = extract(new.parent if "parent" in way else new)
    assert (summary.computed, summary.moved) == (0, 6) and len(FeatureStore(first.store).sources()) == 1
    rows = rows_of(first.store)
    assert sorted(rows) == [
        f"{new}/{name}" for name in ["0.jpg", "a/1.jpg", "a/1.txt", "b.tar/2.jpg", "b.tar/2.txt", "gone.jpg"]
    ]
    assert {row["run"] for row in rows.values()} == {first.run} and rows[f"{new}/b.tar/2.jpg"]["caption"] == "two"
    assert import_table("posts", POSTS, first.store).total == 1 and verify(first.store).problems == []
    assert extract(new).unchanged == 5


def test_a_folder_or_an_archive_that_moved_within_its_source(extract, tmp_path):
    crawl = write(
        tmp_path / "crawl", FILES | {"a/3.jpg": jpeg(3), "b.tar": plain_tar({"2.jpg": jpeg(2), "4.jpg": jpeg(4)})}
    )
    extract(crawl)
    (crawl / "a").rename(crawl / "done")
    (crawl / "b.tar").rename(crawl / "done/c.tar")
    rows = rows_of(extract(crawl).store)
    assert sorted(row["archive"] or row["path"] for row in rows.values()) == [
        *("0.jpg", "done/1.jpg", "done/1.txt", "done/3.jpg", "done/c.tar", "done/c.tar")
    ]


def test_a_copy_and_a_night_with_reposts_are_no_move(extract, crawl, tmp_path):
    extract(crawl)
    assert extract(shutil.copytree(crawl, tmp_path / "copy")).moved == 0
    shutil.rmtree(crawl)
    night = write(tmp_path / "night", {f"{n}.jpg": jpeg(n if n < 4 else 10 + n) for n in range(6)})
    summary = extract(night)
    assert summary.moved == 0 and len(rows_of(summary.store)) == 18


def test_a_file_has_one_row_whichever_folder_names_it(extract, tmp_path):
    crawl = write(tmp_path / "crawl/night", FILES).parent
    first = extract(crawl / "night")
    summary = extract(write(crawl, {"night/0.jpg": jpeg(7)}))
    assert summary.unchanged == 4 and FeatureStore(first.store).sources() == [str(crawl)]
    extract(write(crawl / "night", {"b.tar": plain_tar({"2.jpg": jpeg(2), "8.jpg": jpeg(8)})}))
    (listing := tmp_path / "lists/all.txt").parent.mkdir()
    listing.write_text(f"{write(crawl, {'night/0.jpg': jpeg(9)})}/night/0.jpg")
    extract(listing)
    rows = rows_of(first.store)
    assert len(rows) == 5 and FeatureStore(first.store).sources() == [str(crawl)]
    assert set(rows[f"{crawl}/night/0.jpg"]["earlier"].split(",")) == {content_hash(jpeg(n)) for n in (0, 7)}
    assert import_table("posts", POSTS, first.store, images_root=crawl / "night").total == 1
    assert forget(first.store, source=crawl / "night/a").rows == 2


@pytest.mark.parametrize("deleted", ["one", "one/a"])
def test_a_repost_in_a_folder_of_its_own_is_no_move(deleted, extract, tmp_path):
    extract(write(tmp_path / "one", {f"{post}/image.jpg": jpeg(n) for n, post in enumerate("abc")}))
    shutil.rmtree(tmp_path / deleted)
    summary = extract(write(tmp_path / "two", {"d/image.jpg": jpeg(0)}))
    assert summary.moved == 0 and rows_of(summary.store)[f"{tmp_path}/two/d/image.jpg"]["run"] == summary.run


def test_many_folders_move_at_once_also_through_a_merge(extract, tmp_path):
    crawl = write(tmp_path / "crawl", {f"inbox/{n}/image.jpg": jpeg(n) for n in range(9)})
    part = extract(crawl).store
    merge(part, tmp_path / "main")
    (crawl / "done").mkdir()
    for number in range(8):
        (crawl / f"inbox/{number}").rename(crawl / f"done/{number}")
    assert extract(crawl).moved == 8
    merge(part, tmp_path / "main")
    assert sorted(rows_of(tmp_path / "main")) == sorted(rows_of(part)) == sorted(map(str, crawl.rglob("*.jpg")))
