"""What is not read is named, and ordinary sidecars stay ignored."""

import base64
import gzip
import io
import pickle

import h5py
import numpy as np
import pytest

from pipeline.inputs import read
from stores import InputError
from stores.tables.reader import read_table
from tests.pipeline.inputs.containers import (
    arrow,
    deflate64_zip,
    found_files,
    outcomes,
    plain_tar,
    zip_by_method,
    zipped,
)
from tests.pipeline.pictures import jpeg, write

PIXELS, EMBEDDINGS = np.zeros((2, 32, 32, 3), np.uint8), np.zeros((40, 512), np.float16)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 326812\n"


def saved(save, array):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def save_hdf5(buffer, array):
    with h5py.File(buffer, "w") as file:
        file["train/x"] = array


def save_jpegs_in_hdf5(buffer, data):
    with h5py.File(buffer, "w") as file:
        file.create_dataset("x", (1,), h5py.vlen_dtype(np.uint8))[0] = np.frombuffer(data, np.uint8)


HOLDERS = {
    "a.7z": (b"7z\xbc\xaf\x27\x1c\0\4", "7z"),
    "a.rar": (b"Rar!\x1a\x07\1\0", "RAR"),
    "data.mdb": (bytes(16) + b"\xde\xc0\xef\xbe", "LMDB"),
    "a.tfrecord-00000-of-00002": (bytes(12) + jpeg(0), "TFRecord"),
    "a.jpg.gz": (gzip.compress(jpeg(0)), "gzip"),
    "a.npz": (saved(np.savez_compressed, PIXELS), "npz"),
    "a.npy": (saved(np.save, PIXELS), "npy"),
    "pixels.h5": (saved(save_hdf5, PIXELS), "HDF5"),
    "jpegs.hdf5": (saved(save_jpegs_in_hdf5, jpeg(0)), "HDF5"),
    "a.pkl": (pickle.dumps([jpeg(0)]), "pkl"),
    "a.tsv": (b"id\timage\n1\t" + base64.b64encode(jpeg(0)), "base64"),
}
SIDECARS = {
    **{f"0.{suffix}": b"1" for suffix in ("pyd", "cls2", "index", "inx", "id", "ten", "mp", "cbor", "flac")},
    "0.pth": zipped({"data.pkl": b""}),
    "0.npz": saved(np.savez, EMBEDDINGS),
    "0.npy": saved(np.save, EMBEDDINGS),
    "0.mask.npy": saved(np.save, PIXELS[0, :, :, 0]),
    "0.tsv": b"id\timage\n1\t0.jpg",
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_holder_of_pictures_that_is_not_read_is_set_aside_by_its_format(name, tmp_path):
    data, word = HOLDERS[name]
    for reason in outcomes(tmp_path, name, data)[""], outcomes(tmp_path, "a.tar", plain_tar({name: data}))[name]:
        assert reason.startswith("unsupported format") and word in reason


def test_sidecars_stay_ignored(tmp_path):
    assert outcomes(tmp_path, "a.tar", plain_tar(SIDECARS)) == dict.fromkeys(SIDECARS, "sidecar")
    for name, data in (SIDECARS | {"features.h5": saved(save_hdf5, EMBEDDINGS)}).items():
        assert outcomes(tmp_path, name, data) == {"": "sidecar"}


def test_an_arrow_file_in_an_archive_is_no_sidecar(tmp_path):
    found = outcomes(tmp_path, "a.zip", zipped({"a.arrow": arrow(image=[jpeg(0)])}))
    assert found == {"a.arrow": "not an image: an archive inside an archive"}


def test_deflate64_is_read_and_checked_and_other_methods_are_named(tmp_path):
    files = {"a.jpg": jpeg(0) + bytes(50_000) + jpeg(0), "b.jpg": jpeg(1)}  # only Deflate64 looks so far back
    whole = deflate64_zip(files)
    assert outcomes(tmp_path, "a.zip", whole) == files
    found = outcomes(tmp_path, "a.zip", whole[:2000] + b"??" + whole[2002:])
    assert found["a.jpg"].startswith("corrupt") and found["b.jpg"] == jpeg(1)
    assert "PPMd; unpack the zip" in outcomes(tmp_path, "a.zip", zip_by_method(files, 98, bytes))["a.jpg"]


def test_a_zip_whose_index_has_lost_members_is_reported(tmp_path):
    whole = zipped({"a.jpg": jpeg(0), "b.jpg": jpeg(1)})
    comment_length = whole.index(b"PK\1\2") + 32  # a long comment swallows the next entry
    found = outcomes(tmp_path, "a.zip", whole[:comment_length] + b"\xff" + whole[comment_length + 1 :])
    assert found == {"a.jpg": jpeg(0), "": "corrupt: its index lists 1 of 2 members"}
    assert outcomes(tmp_path, "a.zip", whole[:-18] + bytes(18))[""].startswith("corrupt")


def test_pointers_name_the_command_that_fetches_their_files(tmp_path):
    files = dict.fromkeys(["1.jpg", "a.parquet", "a.tar", "a.arrow", "a.h5", "posts.csv"], LFS)
    files |= {"2.jpg": b"/annex/objects/MD5E-s9--0.jpg\n", "3.jpg": b"../.git/annex/objects/Xx/Yy/MD5E-s9--0.jpg"}
    files |= dict.fromkeys(["photos.dvc", "here.jpg.dvc", "pairs.csv.dvc"], b"outs:\n- md5: 0\n")
    write(tmp_path, files | {"here.jpg": jpeg(0)})
    (tmp_path / "4.jpg").symlink_to(".git/annex/objects/Xx/Yy/MD5E-s9--0.jpg")
    found = {item.path: item for item in read.read(found_files(tmp_path))}
    assert {path: item.reason for path, item in found.items()} == {
        **dict.fromkeys(["1.jpg", "a.parquet", "a.tar", "a.arrow", "a.h5"], "a Git LFS pointer; run git lfs pull"),
        **dict.fromkeys(["2.jpg", "3.jpg", "4.jpg"], "a git-annex pointer; run git annex get"),
        **dict.fromkeys(["posts.csv", "here.jpg.dvc", "pairs.csv.dvc"], "sidecar"),
        "photos.dvc": "a DVC pointer; run dvc pull",
        "here.jpg": None,
    }
    assert found["photos.dvc"].retry  # fetching leaves the pointer as it is
    for kind, remedy in ("posts", "git lfs pull"), ("pairs", "dvc pull"):
        with pytest.raises(InputError, match=remedy):
            read_table(kind, tmp_path / f"{kind}.csv")
