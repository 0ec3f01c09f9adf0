"""Runs over loose files: accounting, reruns and the command line."""

import errno
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import cli
from pipeline import TooManySetAside
from pipeline.execution import plan
from pipeline.execution.worker import Services, Worker
from stores import AmbiguousReference, FeatureStore, InputError, Pool5Error, manifest
from stores.upkeep.remove import remove
from stores.upkeep.verify import verify
from tests.pipeline.pictures import assert_same, encode, jpeg, scene, write, write_tiny_weights

ROOT = Path(__file__).parents[2]


def outcomes(store):
    return {
        row["path"]: (row["status"], (row["reason"] or "").partition(":")[0])
        for row in FeatureStore(store).catalog().to_pylist()
    }


def command(*arguments):
    return CliRunner().invoke(cli.main, list(map(str, arguments)))


def test_the_default_store_opens_in_h5py_and_pandas(extract, crawl, device):
    summary = extract(crawl, features=None, device=device)
    store = FeatureStore(summary.store)
    assert summary.features == ["vgg16", "resnet50", "tags"] and summary.computed == 6
    (shard,) = store.root.glob("vgg16/*.h5")
    with h5py.File(shard) as file:
        assert file["features"].shape == (6, 7, 7, 512) and file["features"].chunks
        np.testing.assert_array_equal(file["features"][:], store.features("vgg16", file["keys"][:].astype(str)))
    tags = pd.read_parquet(store.root / "catalog").merge(pd.read_parquet(store.root / "tags")).set_index("path")
    assert list(tags.loc["3.jpg", "labels"]) == [tag.label for tag in store.tags(["3.jpg"])[0]]
    assert len(tags.loc["3.jpg", "labels"]) == 10
    assert store.catalog(["source", "width", "height"]).to_pylist()[0] == {
        "source": str(crawl),
        "width": 160,
        "height": 120,
    }


def test_every_file_is_accounted_for_and_keeps_its_own_row(extract, tmp_path, device):
    names = [
        "UPPER.JPG",
        "no_extension",
        "x.jpg:large",
        "x?format=jpg",
        "猫 [1].jpg",
        "caf\u00e9.jpg",
        "cafe\u0301.jpg",
    ]
    names += [
        "a/0001.jpg",
        "b/0001.jpg",
        "album.jpg/in.jpg",
        "photo.txt",
        os.fsdecode(b"\xff.jpg"),
        "\\xff.jpg",
        "new\nline",
    ]
    files = {name: jpeg(number) for number, name in enumerate(names)} | {"png.jpg": encode(scene(50), "PNG")}
    junk = {"cut.jpg": jpeg(0)[:2000], "empty.jpg": b"", "404.jpg": b"<html>", "expired": b"URL expired"}
    side = {"._1.jpg": b"\0\5\x16\7", "__MACOSX/x": b"x", ".DS_Store": b"x", "Thumbs.db": b"x", "1.jpg.json": b"{}"}
    crawl = write(tmp_path / "crawl", files | junk | side)
    os.mkfifo(crawl / "pipe.jpg")
    summary = extract(crawl, device=device)
    assert (summary.seen, summary.stored, summary.set_aside, summary.ignored) == (25, 15, 4, 6)
    assert summary.reasons == {"not an image": 2, "truncated": 1, "empty": 1}
    store = FeatureStore(summary.store)
    assert Counter(store.catalog()["status"].to_pylist()) == {"stored": 15, "set_aside": 4, "ignored": 6}

    plain = write(tmp_path / "plain", {f"{number}.jpg": data for number, data in enumerate(reversed(files.values()))})
    alone = FeatureStore(extract(plain, store=tmp_path / "other", device=device).store)
    references = [name.replace("\\", "\\x5c") for name in files]
    expected = alone.features("resnet50", [f"{number}.jpg" for number in reversed(range(15))])
    assert_same(store.features("resnet50", references), expected)
    with pytest.raises(AmbiguousReference, match=r"a/0001\.jpg"):
        store.features("resnet50", ["0001.jpg"])
    with pytest.raises(InputError, match="set aside: truncated"):
        store.features("resnet50", ["cut.jpg"])


def test_links_loops_and_a_store_inside_the_crawl(extract, crawl, tmp_path):
    write(tmp_path / "elsewhere", {"far.jpg": jpeg(20)})
    write(crawl / "z", {"deep.jpg": jpeg(21)})
    links = {
        "loop": crawl,
        "up": tmp_path,
        "alias": crawl / "z",
        "out": tmp_path / "elsewhere",
        "same.jpg": crawl / "0.jpg",
    }
    for name, target in (links | {"dead.jpg": tmp_path / "nothing"}).items():
        (crawl / name).symlink_to(target)
    for computed in (8, 0):
        summary = extract([crawl, crawl / "z", crawl / "1.jpg"], store=crawl / "store")
        assert (summary.computed, summary.seen, summary.stored, summary.to_retry) == (computed, 13, 9, 1)
    found = outcomes(summary.store)
    assert found["out/far.jpg"] == found["z/deep.jpg"] == found["same.jpg"] == ("stored", "")
    assert found["loop"] == found["up"] == found["alias"] == ("ignored", "link to a folder")
    assert found["dead.jpg"] == ("set_aside", "could not be read")
    (crawl / "dead.jpg").unlink()
    assert "dead.jpg" not in outcomes(extract(crawl, store=crawl / "store").store)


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


def test_copies_are_computed_once_and_share_their_originals_fate(extract, tmp_path, monkeypatch):
    bad = encode(scene(0), "GIF")[:3000]  # passes the screen
    crawl = write(tmp_path / "crawl", {f"{n:02d}.jpg": bad if n % 10 == 0 else jpeg(n % 3) for n in range(40)})
    real = plan.Plan.tasks
    monkeypatch.setattr(plan.Plan, "tasks", lambda self, *_: real(self, 4))
    summary = extract(crawl)
    assert (summary.computed, summary.stored, summary.set_aside) == (3, 36, 4)
    assert len(FeatureStore(summary.store).arrays("resnet50")) == 3
    assert verify(summary.store).problems == []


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


def test_another_recipe_is_refused_by_its_field(extract, crawl, tmp_path):
    extract(crawl)
    write(crawl, {"new.jpg": jpeg(9)})
    with pytest.raises(InputError, match="weights_hash"):
        extract(crawl, weights=write_tiny_weights(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="dtype = 'float16'"):
        extract(crawl, dtype="uint8")
    assert len(FeatureStore(tmp_path / "store").arrays("resnet50")) == 6


def test_eight_bit_maps_are_half_the_size_and_within_half_a_step(extract, crawl, tmp_path, device):
    full = extract(crawl, device=device)
    half = extract(crawl, store=tmp_path / "half", dtype="uint8", device=device)
    assert half.store_bytes < 0.52 * full.store_bytes
    a, b = (FeatureStore(run.store).features("resnet50", ["1.jpg", "4.jpg"]).astype(float) for run in (full, half))
    assert np.abs(a - b).max() <= a.max() / 255
    extract(crawl, store=tmp_path / "half", features="vgg16", device=device)
    assert FeatureStore(half.store).recipes["vgg16"]["dtype"] == "uint8"


@pytest.fixture
def failing_open(in_workers):
    def fail(name, code):
        in_workers(f"""
            import os
            def fake(path, *arguments, real=os.open, **options):
                if str(path).endswith({name!r}):
                    raise OSError({code}, os.strerror({code}))
                return real(path, *arguments, **options)
            os.open = fake
        """)

    return fail


def test_an_unreadable_file_is_tried_again_and_keeps_the_row_it_had(extract, crawl, failing_open):
    failing_open("3.jpg", errno.EACCES)
    summary = extract(crawl)
    assert outcomes(summary.store)["3.jpg"] == ("set_aside", "could not be read")
    assert extract(crawl).to_retry == 1
    failing_open("no file", errno.EACCES)
    assert extract(crawl).computed == 1
    failing_open("3.jpg", errno.EIO)
    assert extract(crawl, features="vgg16").to_retry == 1
    assert outcomes(summary.store)["3.jpg"] == ("stored", "")


def test_what_a_path_once_held_can_be_removed_after_the_path_has_gone(extract, crawl, failing_open):
    store = extract(crawl).store
    for content in (b"broken", b"broken again"):
        write(crawl, {"3.jpg": content})
        failing_open("3.jpg" if b"again" in content else "no file", errno.EIO)
        extract(crawl, max_set_aside=1)
    (crawl / "3.jpg").unlink()
    assert extract(crawl).to_retry == 0
    remove(["3.jpg"], store)
    assert len(FeatureStore(store).arrays("resnet50")) == 5


def test_a_fault_of_the_machine_is_not_blamed_on_a_file(extract, crawl, tmp_path, failing_open):
    failing_open("3.jpg", errno.EMFILE)
    with pytest.raises(OSError, match="Too many open files"):
        extract(crawl)
    assert "3.jpg" not in outcomes(tmp_path / "store")


def test_files_that_change_or_vanish_after_the_listing(extract, crawl, monkeypatch):
    def meddle(*arguments):
        write(crawl, {"0.jpg": encode(scene(9, 300, 200))})
        (crawl / "1.jpg").unlink()

    with monkeypatch.context() as patch:
        patch.setattr("pipeline.execution.space.check_space", meddle)
        summary = extract(crawl)
    assert outcomes(summary.store)["1.jpg"] == ("set_aside", "could not be read")
    assert FeatureStore(summary.store).catalog()["width"][0].as_py() == 300
    assert extract(crawl).unchanged == 5


def test_features_that_are_not_finite_are_never_stored(extract, crawl, monkeypatch):
    real = Services.compute

    def overflow(self, *arguments):
        slot = real(self, *arguments)
        self._seat.lane._lanes.slots[slot]["resnet50"][0][2, 0, 0, 5] = np.inf
        return slot

    monkeypatch.setattr(Services, "compute", overflow)
    store = FeatureStore(extract(crawl).store)
    assert outcomes(store.root)["2.jpg"] == ("set_aside", "features not finite")
    assert np.isfinite(store.features("resnet50", ["1.jpg", "3.jpg"])).all() and len(store.arrays("resnet50")) == 5


def test_a_removed_image_does_not_come_back(extract, crawl):
    root = extract(crawl, features=None).store
    remove(["2.jpg"], root)
    write(crawl, {"repost.jpg": jpeg(2), "2.jpg": jpeg(2)})
    summary = extract(crawl, features=None)
    assert (summary.computed, summary.stored, summary.ignored) == (0, 5, 2)
    assert len(pd.read_parquet(Path(root, "tags"))) == 5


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


def test_a_bad_night_keeps_its_good_files_and_exits_1(extract, crawl, tiny_weights):
    store = extract(crawl).store
    write(crawl, {"a.jpg": b"<html>", "b.jpg": b"<html>", "c.jpg": jpeg(9), "c.json": b"{}"})
    result = command(
        "extract", "--images", crawl, "--store", store, "--weights", tiny_weights, "--device", "cpu", "--json"
    )
    counts = json.loads(result.stdout)
    assert result.exit_code == 1 and "2 of the 3 new files" in result.stderr
    assert "Device: CPU (as asked)" in result.stderr
    assert [counts[key] for key in ("seen", "stored", "set_aside", "ignored", "computed")] == [10, 7, 2, 1, 1]
    assert json.loads(command("status", "--store", store, "--json").stdout)["reasons"] == {"not an image": 2}
    write(crawl, {"d.jpg": b""})
    assert extract(crawl, max_set_aside=1).new_set_aside == 1


@pytest.mark.parametrize("remedy", ["mend", "delete", "accept"])
def test_a_bad_night_stays_red_until_it_is_mended_or_accepted(remedy, extract, crawl):
    extract(crawl)
    write(crawl, {"a.jpg": b"<html>", "b.jpg": b"<html>", "c.jpg": jpeg(0)})
    with pytest.raises(TooManySetAside, match="2 of the 3 new files"):
        extract(crawl)
    assert extract(crawl / "0.jpg").stored == 1  # a run that does not name them is not to blame
    write(crawl, {f"good {number}.jpg": jpeg(0) for number in range(9)})
    with pytest.raises(TooManySetAside, match="2 of the 3 files that an earlier run found new"):
        extract(crawl)
    if remedy == "mend":
        write(crawl, {"a.jpg": jpeg(1)})
    elif remedy == "delete":
        (crawl / "a.jpg").unlink()
    else:
        extract(crawl, max_set_aside=0.7)
    assert extract(crawl).set_aside == (2 if remedy == "accept" else 1)
    assert not list(crawl.parent.glob("store/.unaccepted/*"))


def test_files_that_cannot_be_read_keep_the_run_red_until_they_can(extract, crawl, failing_open):
    extract(crawl)
    write(crawl, {f"{number} new.jpg": jpeg(number) for number in range(2)})
    failing_open("new.jpg", errno.EACCES)
    for _ in range(2):
        with pytest.raises(TooManySetAside, match="2 of the 2"):
            extract(crawl)
    failing_open("no file", errno.EACCES)
    assert extract(crawl).stored == 8


def test_a_bad_night_that_was_cut_short_is_red_when_it_is_finished(extract, crawl, monkeypatch):
    write(crawl, {f"bad {number}.jpg": b"" for number in range(7)})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.execution.progress.Progress.finish", lambda *arguments: 1 / 0)
        extract(crawl)
    with pytest.raises(TooManySetAside, match="7 of the 13"):
        extract(crawl)


def test_a_crawl_with_nothing_good_fails_every_time(extract, tmp_path):
    crawl = write(tmp_path / "crawl", {"a.jpg": b""})
    for _ in range(2):
        with pytest.raises(TooManySetAside):
            extract(crawl)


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


def test_a_listed_file_that_has_gone_keeps_its_features(extract, crawl):
    (listing := crawl / "list.txt").write_text("0.jpg\n1.jpg\nnever.jpg\n2.jpg")
    extract(listing)
    (crawl / "0.jpg").unlink()
    summary = extract(listing)
    assert (summary.set_aside, summary.new_set_aside) == (2, 0)
    assert FeatureStore(summary.store).features("resnet50", ["0.jpg"]).any()


def test_a_run_on_part_of_a_crawl_leaves_the_other_rows(extract, crawl):
    (crawl / "dead.jpg").symlink_to("nothing")
    before = outcomes(extract(crawl, store=crawl / "store").store)
    assert outcomes(extract(crawl / "1.jpg", store=crawl / "store").store) == before
    assert outcomes(extract(f"{crawl}/**", store=crawl / "store").store) == before


def test_remove_also_erases_what_a_file_held_before(extract, crawl):
    root = extract(crawl).store
    for data in (jpeg(20), jpeg(21), b"<html>gone</html>"):
        extract(write(crawl, {"0.jpg": data}), max_set_aside=1)
    extract(crawl, features="vgg16")
    assert len(remove(["0.jpg"], root).erased) == 3
    assert len(FeatureStore(root).arrays("resnet50")) == 5
