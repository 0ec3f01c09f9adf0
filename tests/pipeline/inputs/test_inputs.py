"""The same photos, however they are stored, give the same rows."""

import os
import random
import tarfile

import numpy as np
import pytest

from pipeline.execution.worker import Worker
from pipeline.inputs import formats, read
from stores import AmbiguousReference, FeatureStore, InputError
from tests.pipeline.inputs.containers import found_files, parquet, tar, zipped
from tests.pipeline.pictures import jpeg, write

PHOTOS = {f"{number:09d}.jpg": jpeg(number) for number in range(5)}


ARCHIVES = {
    "a.tar": tar(PHOTOS),
    "a.tar.gz": tar(PHOTOS, "w:gz"),
    "a.tar.xz": tar(PHOTOS, "w:xz"),
    "a.zip": zipped(PHOTOS),
    "a.parquet": parquet(key=list(PHOTOS), jpg=list(PHOTOS.values()), sha256=["of the download"] * 5),
    "no suffix": tar(PHOTOS, format=tarfile.GNU_FORMAT),
}


def items(*images):
    return {item.path: item.data or item.reason.partition(":")[0] for item in read.read(found_files(*images))}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_gives_the_features_of_its_loose_files_and_is_opened_once(name, extract, tmp_path, monkeypatch):
    loose = FeatureStore(extract(write(tmp_path / "loose", PHOTOS), store=tmp_path / "loose store").store)
    archive = write(tmp_path / "crawl", {name: ARCHIVES[name]}) / name
    store = FeatureStore(extract(archive).store)
    members = [f"{name}/{photo}" for photo in PHOTOS]
    assert store.catalog()["path"].to_pylist() == members
    np.testing.assert_array_equal(store.features("resnet50", members), loose.features("resnet50", list(PHOTOS)))
    assert list(read.originals(store.catalog().to_pylist()[1:2]).values()) == [jpeg(1)]
    assert extract(archive, features="vgg16").computed == 5
    monkeypatch.setattr(Worker, "run", None)
    assert extract(archive.parent).unchanged == 5


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_names_and_contents_agree_with_the_standard_library(kind, tmp_path):
    chance = random.Random(kind)
    names = ["plain", "./dot", "猫", os.fsdecode(b"\xff"), "folder/" * 15 + "long"] + ["x" * 200] * (kind != 0)
    files = {name: b"\xff\xd8\xff" + chance.randbytes(chance.choice([0, 509, 510, 3000])) for name in names}
    write(tmp_path, {"a.tar": tar(files, format=kind) + tar({"appended": jpeg(0)})})
    expected = {f"a.tar/{name}".replace("./", "").replace("\udcff", "\\xff"): data for name, data in files.items()}
    assert items(tmp_path) == expected | {"a.tar/appended": jpeg(0)}


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_cut_or_mangled_archive_is_reported_and_never_raises(name, tmp_path):
    chance, whole = random.Random(0), ARCHIVES[name]
    for _ in range(60):
        at = chance.randrange(600, len(whole.rstrip(b"\0")))
        found = items(write(tmp_path, {name: whole[:at]}))
        assert all(value in PHOTOS.values() for value in found.values() if isinstance(value, bytes))
        assert found.get(name) in ("truncated", "corrupt") or len(found) == 5
        assert items(write(tmp_path, {name: whole[:at] + chance.randbytes(8) + whole[at + 8 :]}))


def test_an_interrupted_img2dataset_run_and_its_completion(extract, tmp_path):
    sidecars = {name.replace("jpg", "json"): b"{}" for name in PHOTOS}
    whole = tar(dict(sorted((PHOTOS | sidecars).items())))
    cut = whole[: whole.index(jpeg(4)) + 100]
    crawl = write(tmp_path / "jan", {"0.tar": cut, "0.parquet": parquet(key=["0"], url=["u"]), "0_stats.json": b"{}"})
    summary = extract(crawl)
    assert (summary.stored, summary.reasons, summary.ignored) == (4, {"truncated": 2}, 6)
    summary = extract(write(crawl, {"0.tar": whole}))
    store = FeatureStore(summary.store)
    assert (summary.computed, summary.set_aside, summary.seen, len(store.catalog())) == (1, 0, 12, 12)

    extract(write(tmp_path / "feb", {"0.tar": tar({"000000000.jpg": jpeg(77)})}))  # keys are positions, so they repeat
    with pytest.raises(AmbiguousReference):
        store.hashes(["0.tar/000000000.jpg"])
    assert len(set(store.hashes(["jan/0.tar/000000000.jpg", "feb/0.tar/000000000.jpg"]))) == 2


def test_odd_members(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 20_000)
    odd = {"bomb.jpg": jpeg(0) + bytes(10**6), "empty.jpg": b"", "../out.jpg": jpeg(1), "in.tar": tar(PHOTOS)}
    files = {
        "a.zip": zipped(odd),
        "a.docx": zipped(PHOTOS),
        "empty.zip": zipped({}),
        "a.parquet": parquet(key=["a", "b"], jpg=[jpeg(0), None], error_message=[None, "HTTP 404"]),
        "b.parquet": parquet(image=[{"bytes": jpeg(2), "path": "x"}]),
        "c.parquet": parquet(left=[jpeg(2)], right=[jpeg(3)]),
        "d.parquet": parquet(key=[0], picture=[jpeg(2)], phash=[b"1"]),
        "e.parquet": parquet(url=["u"], phash=[b"1"]),
        "new.zip": zipped(PHOTOS).replace(b"PK\1\2\x14\3\x14", b"PK\1\2\x14\3\x86"),
        "big.jpg": odd["bomb.jpg"] * 5,
    }
    assert items(write(tmp_path, files)) == {
        "a.zip/bomb.jpg": "too large",
        "a.zip/empty.jpg": "empty",
        "a.zip/out.jpg": jpeg(1),
        "a.zip/in.tar": "not an image",
        "a.docx": "sidecar",
        "empty.zip": "empty archive",
        "a.parquet/a": jpeg(0),
        "a.parquet/b": "download failed",
        "b.parquet/x": jpeg(2),
        "c.parquet/0": jpeg(2),
        "c.parquet/0/right": jpeg(3),
        "d.parquet/0": jpeg(2),
        "e.parquet": "sidecar",
        "new.zip": "corrupt",
        "big.jpg": "too large",
    }


def test_links_in_a_tar_get_their_targets_features(extract, tmp_path):
    links = [
        ("hard.jpg", tarfile.LNKTYPE, "d/a.jpg"),
        ("d/soft.jpg", tarfile.SYMTYPE, "a.jpg"),
        ("x", tarfile.SYMTYPE, "/y"),
    ]
    summary = extract(write(tmp_path / "crawl", {"a.tar": tar({"d/a.jpg": jpeg(0)}, links=links)}))
    assert (summary.stored, summary.ignored, summary.computed) == (3, 1, 1)
    assert len(set(FeatureStore(summary.store).hashes(["hard.jpg", "soft.jpg", "a.jpg"]))) == 1


def test_globs_and_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write(tmp_path, {"c/a/1.jpg": jpeg(1), "c/b/2.jpg": jpeg(2), "c/b/3.png": b"", "c/[x].jpg": jpeg(3)})
    )
    both = {"a/1.jpg": jpeg(1), "b/2.jpg": jpeg(2)}
    assert items("c/*/*.jpg") == items("c/**/[12].jpg", "c/a*") == both
    assert items("c/[x].jpg") == {"[x].jpg": jpeg(3)}
    write("c", {"list.txt": f'\ufeffa/1.jpg\r\n\r\n "{tmp_path}/c/b/2.jpg" \r\n./a/1.jpg\r\ngone.jpg'.encode()})
    assert items("c/list.txt") == both | {"gone.jpg": "could not be read"}
    write("lists", {"from here.txt": b"c/a/1.jpg\n"})
    assert items("lists/from here.txt") == {"c/a/1.jpg": jpeg(1)}
    write("lists", {"c/a/1.jpg": jpeg(9)})
    with pytest.raises(InputError, match="could be"):
        items("lists/from here.txt")
