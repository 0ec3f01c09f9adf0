"""What `--images` names: patterns, pipes, and the folders that are not part of a crawl."""

import os

import pytest
from click.testing import CliRunner

import cli
from pipeline.inputs import system_folders
from pipeline.inputs.find import find
from stores import FeatureStore, InputError
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.pipeline.inputs.containers import tar, zipped
from tests.pipeline.inputs.test_inputs import items
from tests.pipeline.pictures import jpeg, write

PHOTO = jpeg(0)


def test_braces(tmp_path, monkeypatch):
    shards = {f"jan [1]/{number:05}.tar": tar({"a.jpg": PHOTO}) for number in range(8, 12)}
    monkeypatch.chdir(write(tmp_path, shards | {"feb/a.jpg": PHOTO, "mar/a.jpg": PHOTO, "{x,y}.jpg": PHOTO}))
    assert list(items("jan [1]/{00009..00010}.tar")) == ["00009.tar/a.jpg", "00010.tar/a.jpg"]
    assert list(find([tmp_path / "jan [1]/{00009..00010}.tar"], "store").sources) == [str(tmp_path / "jan [1]")]
    assert set(items("{feb,mar}")) == set(items("{feb,mar}/*.{jpg,png}")) == {"feb/a.jpg", "mar/a.jpg"}
    assert list(items("{x,y}.jpg")) == ["{x,y}.jpg"]
    with pytest.raises(InputError, match=r"00012\.tar does not exist"):
        items("jan [1]/{00009..00012}.tar")


def test_a_pattern_that_the_shell_expanded_gets_advice():
    result = CliRunner().invoke(cli.main, ["extract", "--images", "0.tar", "1.tar"])
    assert result.exit_code == 2 and "put a pattern in quotes" in result.output


def test_a_list_from_a_pipe(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.jpg": PHOTO, "b/c.jpg": PHOTO, "unlisted.jpg": PHOTO}))
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(f"{tmp_path}/a.jpg\n" * 20 + "b\n")
    with open(reading):
        assert items(f"/dev/fd/{reading}") == {"a.jpg": PHOTO, "b/c.jpg": PHOTO}


def test_system_folders_are_ignored_on_disk_and_in_archives(tmp_path):
    folders = ["a/@eaDir/b.jpg", "#recycle", ".@__thumb", ".Trashes/501", "$Recycle.Bin/S-1-5", ".Trash-1000/files"]
    folders += [".local/share/Trash", "DCIM/.thumbnails", ".ipynb_checkpoints", ".git/lfs", "__MACOSX"]
    ignored = [f"{folder}/x.jpg" for folder in folders] + ["DCIM/.trashed-1700000000-x.jpg"]
    kept = ["trash/x.jpg", "thumbnails/x.jpg", ".cache/hub/x.jpg", "my.git/x.jpg", ".github/x.jpg", ".x.jpg"]
    files = dict.fromkeys(ignored + kept, PHOTO)
    expected = dict.fromkeys(ignored, "system file") | dict.fromkeys(kept, PHOTO)
    assert items(write(tmp_path / "loose", files)) == expected
    for name, archive in {"a.tar": tar(files), "a.zip": zipped(files)}.items():
        found = items(write(tmp_path, {name: archive}) / name)
        assert found == {f"{name}/{path}": value for path, value in expected.items()}


def test_a_system_folder_that_is_named_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"c/.Trash/a.jpg": PHOTO, "c/.Trash/@eaDir/b.jpg": PHOTO}))
    assert items("c/.Trash") == {"a.jpg": PHOTO, "@eaDir/b.jpg": "system file"}
    assert items("c", "c/.Trash") == {".Trash/a.jpg": PHOTO, ".Trash/@eaDir/b.jpg": "system file"}
    assert items("c/.Trash/a.jpg") == {"a.jpg": PHOTO}
    assert items("*/.Trash/*.jpg") == {"c/.Trash/a.jpg": PHOTO}
    assert items("c/.Trash/*/*.jpg") == {"@eaDir/b.jpg": "system file"}


def test_rows_stored_from_a_system_folder_become_ignored_and_can_be_removed(extract, tmp_path, monkeypatch):
    crawl = write(tmp_path / "crawl", {"a.jpg": PHOTO, ".Trash-1000/deleted.jpg": jpeg(1)})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(system_folders, "mark", lambda files, wanted: files)
        assert extract(crawl).stored == 2
    summary = extract(crawl)
    assert (summary.stored, summary.ignored, extract(crawl).unchanged) == (1, 1, 2)
    assert verify(summary.store).problems == []
    remove(["deleted.jpg"], summary.store)
    assert len(FeatureStore(summary.store).arrays("resnet50")) == 1
