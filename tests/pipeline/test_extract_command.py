"""What `extract` refuses to start on, and the messages that it gives."""

import os
import shutil
from pathlib import Path

import pytest

from stores import FeatureStore, InputError, Pool5Error, manifest
from tests.pipeline.helpers import command
from tests.pipeline.pictures import jpeg, write, write_tiny_weights


def test_the_run_stops_before_starting_if_the_disk_is_too_small(extract, crawl, tmp_path, monkeypatch):
    extract(crawl)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 300_000))
    write(crawl, {f"copy {n}.jpg": jpeg(n) for n in range(6)})
    assert extract(crawl).stored == 12  # copies need no space
    write(crawl, {"a.jpg": jpeg(7), "b.jpg": jpeg(8)})
    with pytest.raises(Pool5Error, match=r"300\.0 kB free"):
        extract(crawl, weights=tmp_path / "never looked at")


def test_a_second_writer_is_refused(extract, crawl):
    with manifest.writing(Path(extract(crawl).store)), pytest.raises(Pool5Error, match="Another pool5 command"):
        extract(crawl)


def test_another_recipe_is_refused_by_its_field(extract, crawl, tmp_path):
    extract(crawl)
    write(crawl, {"new.jpg": jpeg(9)})
    with pytest.raises(InputError, match="weights_hash"):
        extract(crawl, weights=write_tiny_weights(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="dtype = 'float16'"):
        extract(crawl, dtype="uint8")
    assert len(FeatureStore(tmp_path / "store").arrays("resnet50")) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images nowhere", "does not exist"),
        ("--images empty", "No images were found"),
        ("--images sidecars", "No images were found"),
        ("--images crawl --features vgg17", "Choose from: vgg16"),
        ("--images crawl --weights empty", "pool5 download"),
        ("--images crawl --store sidecars", "holds other files"),
        ("--images crawl --store s3://bucket/store", "local or mounted disk"),
        ("--images crawl --store crawl", "is the store"),
        ("--images crawl --workers 2 --scheduler x", "either --workers"),
        ("--images https://example.invalid/a.jpg", "does not download"),
    ],
)
def test_a_mistake_gets_one_message_and_exits_2(arguments, message, crawl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("sidecars", {"a.json": b"{}"})
    os.mkdir("empty")
    result = command("extract", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_a_failed_download_says_what_to_do(extract, crawl, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(Pool5Error, match=r"(?s)no route.*--weights DIR"):
        extract(crawl, weights=None)


def test_download_fills_a_weights_folder(extract, crawl, tmp_path, tiny_weights, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision: tiny_weights / repo / name)
    assert command("download", tmp_path / "weights", "--features", "vgg16").exit_code == 0
    assert extract(crawl, features="vgg16", weights=tmp_path / "weights").computed == 6
