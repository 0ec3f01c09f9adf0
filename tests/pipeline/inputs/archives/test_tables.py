"""Pictures are found wherever a Parquet or Arrow file keeps them."""

import base64
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.inputs import read
from pipeline.inputs.archives.damage import CUT_OFF
from stores import FeatureStore
from tests.pipeline.inputs.containers import arrow, listed, outcomes, parquet, plain_tar
from tests.pipeline.pictures import jpeg, write

A, B, C = jpeg(0), jpeg(1), jpeg(2)
WRITERS = {
    "a.parquet": parquet,
    "stream.arrow": arrow,
    "file.arrow": lambda **columns: arrow(pa.ipc.new_file, **columns),
}


def cell(data, path=None):
    return {"bytes": data, "path": path}


def text(data):
    return base64.b64encode(data).decode()


LAYOUTS = {
    "list": (
        {"images": [[cell(A), cell(B)], [], None, [cell(C)]]},
        {"0/images/0": A, "0/images/1": B, "3/images/0": C},
    ),
    "second column": (
        {"key": ["k", "l"], "mask": [B, None], "image": [A, C]},
        {"k": A, "k/mask": B, "l": C},
    ),
    "file names": (
        {"image": [cell(A, "cup.jpg"), cell(B), cell(C, "zip://d/cat.jpg::/cache/all.zip")]},
        {"cup.jpg": A, "1": B, "d/cat.jpg": C},
    ),
    "a key before a file name": ({"key": ["k"], "image": [cell(A, "cup.jpg")]}, {"k": A}),
    "structs": (
        {"turns": [[{"says": "hello", "shows": None}, {"says": "look", "shows": {"photo": A}}]]},
        {"0/turns/1/shows/photo": A},
    ),
    "map": (
        {"files": pa.array([[("a", A)], [("b", B)]], pa.map_(pa.string(), pa.large_binary()))},
        {"0/files/0/value": A, "1/files/0/value": B},
    ),
    "dictionary": ({"photo": pa.array([A, B, A]).dictionary_encode()}, {"0": A, "1": B, "2": A}),
    "base64": (
        {"b64": [text(A), f"data:image/jpeg;base64,{text(B)}", base64.urlsafe_b64encode(C).decode().rstrip("="), "?"]},
        {"0": A, "1": B, "2": C, "3": "not an image"},
    ),
    "late": ({"shots": [[]] * 150 + [[A]]}, {"150/shots/0": A}),
    "failed": ({"key": ["k", "l"], "jpg": [None, A]}, {"k": "download failed", "l": A}),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_picture_gets_a_row(name, layout, tmp_path):
    columns, expected = LAYOUTS[layout]
    assert outcomes(tmp_path, name, WRITERS[name](**columns)) == expected


@pytest.mark.parametrize("name", WRITERS)
def test_tables_whose_pictures_cannot_be_had_say_why(name, tmp_path):
    def found(**columns):
        return outcomes(tmp_path, name, WRITERS[name](**columns))

    assert found(image=[cell(None, "/data/a.jpg")])["0"].startswith("only a path: the row names /data/a.jpg")
    assert found(shots=[[cell(None, "a.jpg")]])["0/shots/0"].startswith("only a path")
    assert "pixels in the column 'image'" in found(image=[[[0, 255], [255, 0]]])[""]
    sidecar = found(image=["a.jpg"], phash=[b"1"], audio=[cell(b"RIFF", "a.wav")], embedding=[[0.5]])
    assert list(sidecar) == [""] and sidecar[""].startswith("sidecar")


@pytest.mark.parametrize("name", ["stream.arrow", "file.arrow"])
@pytest.mark.parametrize("zeros", [0, 20_000])
def test_a_cut_arrow_file_keeps_its_whole_batches(name, zeros, tmp_path):
    whole = WRITERS[name](image=[A, B, C])
    second_batch = whole.index(b"\xff\xff\xff\xff", whole.index(B) + len(B))
    assert outcomes(tmp_path, name, whole[:second_batch] + bytes(zeros)) == {"0": A, "1": B, "": CUT_OFF}


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    pq.write_table(pa.table({"jpg": [A, B, C]}), buffer := io.BytesIO(), 1, compression=None, write_page_checksum=True)
    found = outcomes(tmp_path, "a.parquet", buffer.getvalue().replace(B, B[:-9] + b"!" + B[-8:]))
    assert found.pop("").startswith("corrupt") and found == {"0": A, "2": C}


def test_large_rows_are_read_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.archives.parquet.BATCH_BYTES", 100_000)
    rows = [jpeg(number) + bytes(100_000) for number in range(32)]
    pq.write_table(pa.table({"jpg": rows}), buffer := io.BytesIO(), use_dictionary=False, write_batch_size=1)
    file = listed(tmp_path, "a.parquet", buffer.getvalue())
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for item in read.read([file]) if item.data]
    assert len(held) == 32 and max(held) < sum(map(len, rows))


def test_failed_downloads_count_alike_in_each_of_img2datasets_layouts(extract, tmp_path):
    log = {
        "key": ["0", "1", "2"],
        "status": ["success", "failed_to_download", "failed_to_resize"],
        "error_message": [None, "HTTP Error 404", "image too small"],
    }
    files = {
        "parquet/00000.parquet": parquet(**log, jpg=[A, None, None]),
        "tar/00000.parquet": parquet(**log),
        "tar/00000.tar": plain_tar({"0.jpg": A, "0.json": b"{}"}),
        "files/00000.parquet": parquet(**log),
        "files/00000/0.jpg": A,
        "names.parquet": parquet(image=[cell(B, "cat.jpg")]),
    }
    summary = extract(write(tmp_path / "crawl", files), max_set_aside=1)
    assert (summary.stored, summary.reasons) == (4, {"download failed": 6})
    store = FeatureStore(summary.store)
    reasons = {row["path"]: row["reason"] for row in store.catalog().to_pylist()}
    assert {reasons[f"{layout}/00000.parquet/1"] for layout in ("parquet", "tar", "files")} == {
        "download failed: HTTP Error 404"
    }
    assert len(store.hashes(["cat.jpg"])) == 1
