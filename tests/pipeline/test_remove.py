"""`remove`: which pictures a reference means, and that no trace of them is left."""

import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest

from pipeline import repair
from pipeline.remove import remove
from stores import FeatureStore, InputError, Pool5Error, journal, removals
from stores.lists import read_list
from tests.builders import put_rows
from tests.pipeline.helpers import KEYS, command, everything, held
from tests.pipeline.pictures import jpeg, write
from tests.pipeline.store_model import tar_of


@pytest.fixture
def root(extract, crawl):
    return Path(extract(crawl).store)


def lose_rows(root, extract, crawl):
    """Run `extract`, and leave the catalog as `kill -9` would have."""
    before = FeatureStore(root).catalog()
    extract(crawl)
    put_rows(root, before, afresh=True)
    (root / journal.FOLDER).mkdir(exist_ok=True)


def test_a_renumbered_picture_stays(root, extract, crawl):
    extract(write(crawl, {"1.jpg": jpeg(7), "2.jpg": jpeg(1)}))
    result = remove("1.jpg", root)
    assert held(root) == [0, 1, 2, 3, 4, 5]
    assert [(content.content_hash, content.paths) for content in result.kept] == [(KEYS[1], [f"{crawl}/2.jpg"])]
    remove("2.jpg", root)
    assert held(root) == [0, 3, 4, 5]


def test_a_renumbered_picture_stays_before_a_run_has_seen_its_new_name(root, extract, crawl):
    write(crawl, {"1.jpg": jpeg(7), "9.jpg": jpeg(1)})
    with pytest.raises(InputError, match=f"(?s)renamed since the last run.*{KEYS[1]}.*{KEYS[7]}"):
        remove("1.jpg", root)
    extract(crawl / "1.jpg")
    remove("1.jpg", root)
    assert held(root) == [0, 1, 2, 3, 4, 5]


def test_paths_with_different_histories_are_refused(extract, tmp_path):
    users = ["ann/avatar.jpg", "bob/avatar.jpg", "cy/avatar.jpg"]
    crawl = write(tmp_path / "users", {path: jpeg(number) for number, path in enumerate(users)})
    root = extract(crawl).store
    extract(write(crawl, dict.fromkeys(users, jpeg(9))))
    with pytest.raises(InputError, match=r"(?s)Nothing was removed.*ann/avatar.*bob/avatar.*cy/avatar"):
        remove("avatar.jpg", root)
    assert held(root) == [0, 1, 2, 9]
    remove("bob/avatar.jpg", root)
    assert held(root) == [0, 2]


def test_copies_with_one_history_are_one_reference(root, extract, crawl):
    extract(write(crawl, {"again/1.jpg": jpeg(1)}))
    assert remove("1.jpg", root).erased[0].paths == [f"{crawl}/1.jpg", f"{crawl}/again/1.jpg"]


@pytest.mark.parametrize("place", ["file", "member", "remote file", "remote member"])
def test_a_file_that_changed_since_the_last_run(place, extract, tmp_path):
    crawl = f"{'file://' * ('remote' in place)}{tmp_path}/changing"

    def put(files):
        for name, data in ({"a.tar": tar_of(files)} if "member" in place else files).items():
            with fsspec.open(f"{crawl}/{name}", "wb") as file:
                file.write(data)

    put({"0.jpg": jpeg(0), "1.jpg": jpeg(1)})
    root = extract(crawl).store
    put({"0.jpg": jpeg(0), "1.jpg": jpeg(7)})
    assert [content.content_hash for content in remove("1.jpg", root).blocked] == [KEYS[7]]
    extract(crawl)
    assert held(root) == [0]


@pytest.mark.parametrize("broken", [b"", jpeg(8)[:900], b"<html>"], ids=["emptied", "cut", "a page"])
def test_a_member_that_was_broken_and_then_dropped(broken, extract, tmp_path):
    for members in {"1.jpg": jpeg(1)}, {"1.jpg": broken}, {}:
        crawl = write(tmp_path / "tars", {"a.tar": tar_of({"0.jpg": jpeg(0), **members})})
        root = extract(crawl, max_set_aside=1).store
    assert "set_aside" not in FeatureStore(root).catalog(["status"])["status"].to_pylist()
    remove("a.tar/1.jpg", root)
    assert held(root) == [0]


@pytest.mark.parametrize("reference", ["7.jpg", "new/7.jpg", "{crawl}/new/7.jpg", "8.jpg", "a.tar/8.jpg", KEYS[7]])
def test_features_with_no_catalog_row(reference, root, extract, crawl):
    lose_rows(root, extract, write(crawl, {"new/7.jpg": jpeg(7), "a.tar": tar_of({"8.jpg": jpeg(8)})}))
    assert remove(reference.format(crawl=crawl), root).unnamed == 1
    assert held(root) == [0, 1, 2, 3, 4, 5, 7 if "8.jpg" in reference else 8]


def test_a_name_that_also_has_features_with_no_row_is_refused(root, extract, crawl):
    lose_rows(root, extract, write(crawl, {"new/1.jpg": jpeg(7)}))
    with pytest.raises(InputError, match=r"new/1\.jpg"):
        remove("1.jpg", root)


def test_the_journal_names_features_whose_file_has_gone(root, extract, crawl):
    lose_rows(root, extract, write(crawl, {"7.jpg": jpeg(7)}))
    journal.note(root, [f"{crawl}/7.jpg"], [KEYS[7]])
    (crawl / "7.jpg").unlink()
    extract(crawl)
    remove("7.jpg", root)
    assert held(root) == [0, 1, 2, 3, 4, 5]


def test_what_a_file_held_when_its_features_were_marked_as_lost(root, extract, crawl, tmp_path):
    (root / "resnet50").rename(tmp_path / "unmounted")
    repair.check(root, repair=True)
    (tmp_path / "unmounted").rename(root / "resnet50")
    extract(write(crawl, {"1.jpg": jpeg(7)}))
    remove("1.jpg", root)
    assert held(root) == [0, 2, 3, 4, 5]


def test_a_picture_on_disk_and_a_hash_that_was_never_seen(root, extract, crawl, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "inbox", {"mail.jpg": jpeg(2), "new.jpg": jpeg(7), "3.jpg": jpeg(9)}))
    result = remove(["mail.jpg", "./new.jpg", KEYS[8].upper()], root)
    assert (len(result.erased), len(result.blocked)) == (1, 2)
    assert extract(write(crawl, {"7.jpg": jpeg(7), "8.jpg": jpeg(8)})).computed == 0
    with pytest.raises(InputError, match=r"(?s)crawl/3\.jpg.*inbox/3\.jpg"):
        remove("3.jpg", root)
    assert held(root) == [0, 1, 3, 4, 5]


def test_a_dry_run_changes_nothing_and_says_the_same(root, crawl):
    before = everything(root)
    planned = json.loads(command("remove", "1.jpg", "--store", root, "--dry-run", "--json").stdout)
    assert planned["erased"] == [{"content_hash": KEYS[1], "paths": [f"{crawl}/1.jpg"], "feature_sets": ["resnet50"]}]
    assert "Would erase 1 image" in command("remove", "1.jpg", "--store", root, "--dry-run").stdout
    assert everything(root) == before
    assert json.loads(command("remove", "1.jpg", "--store", root, "--json").stdout) == planned | {"dry_run": False}


def test_odd_names_are_printed_as_text(root, extract, crawl):
    names = ["a\x1b[2J\n.jpg", os.fsdecode(b"\xff.jpg")]
    extract(write(crawl, {names[0]: jpeg(7), names[1]: jpeg(8)}))
    printed = command("remove", *names, "--store", root, color=True).stdout
    assert f"{KEYS[7]}  {crawl}/a\\x1b[2J\\n.jpg\n" in printed and f"{crawl}/\\xff.jpg\n" in printed


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa/1.jpg\r\n\r\n b c.jpg \r\n",
        'path\n"a/1.jpg",,\n,,\n""\n\'b c.jpg\'',
        "# ticket\ra\\1.jpg;\rb c.jpg\t\r",
    ],
)
def test_a_list_as_it_is_really_saved(text, tmp_path):
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert read_list(tmp_path / "list.csv") == ["a/1.jpg", "b c.jpg"]


def test_a_list_is_removed_whole_or_not_at_all(root, tmp_path):
    write(tmp_path, {"typo": b"1.jpg\n22.jpg", "wide": "1.jpg".encode("utf-16"), "empty": b"\n"})
    for name, message in {"typo": "22.jpg", "wide": "UTF-8", "empty": "Name the", "none": "Cannot read"}.items():
        result = command("remove", "--from-file", tmp_path / name, "--store", root)
        assert result.exit_code == 2 and message in result.stderr
    assert removals.read(root) == set()
    command("remove", "0.jpg", "--from-file", "-", "--store", root, input=f'\ufeff"{KEYS[1].upper()}"\r\n2.jpg')
    assert held(root) == [3, 4, 5]


@pytest.mark.parametrize("harm", ["short", "header", "headless", "stray"])
def test_files_out_of_use_keep_no_removed_features(harm, root):
    store = FeatureStore(root)
    gone, stays = (row.tobytes() for row in store.features("resnet50", ["1.jpg", "2.jpg"]))
    for shard in list(root.glob("resnet50/*.h5")):
        data = shard.read_bytes()
        if harm == "stray":
            shutil.copy(shard, f"{shard}.bak")
        else:
            shard.write_bytes({"short": data[:-1], "header": b"x" + data[1:], "headless": data[1:]}[harm])
    if harm != "stray":
        repair.check(root, repair=True)
    assert harm == "stray" or any(gone in data for data in everything(root / "damaged").values())
    assert remove("1.jpg", root).scrubbed
    assert not any(gone in data for data in everything(root).values())
    assert any(stays in data for data in everything(root / "damaged").values()) == (harm != "headless")


def test_an_unmounted_feature_folder_is_not_passed_over(root, tmp_path):
    (root / "resnet50").rename(tmp_path / "unmounted")
    with pytest.raises(Pool5Error, match="Mount it"):
        remove("1.jpg", root)
    (tmp_path / "unmounted").rename(root / "resnet50")
    assert len(remove("1.jpg", root).erased) == 1 and held(root) == [0, 2, 3, 4, 5]
