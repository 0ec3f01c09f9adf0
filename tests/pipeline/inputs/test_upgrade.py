"""A store that an earlier reader wrote gains what that reader missed."""

import pyarrow.compute as pc

from pipeline import items
from stores import FeatureStore, catalog
from tests.pipeline.decoding.test_formats import RAW
from tests.pipeline.inputs.containers import arrow, deflate64_zip, parquet, plain_tar
from tests.pipeline.pictures import jpeg, write

EARLIER_READER = """
from pipeline import items
from pipeline.decoding import screen
from pipeline.inputs.archives import reader, rows, zips
from pipeline.inputs.archives.member import whole_archive
items.READER_VERSION = 0
zips.DEFLATE64 = None
screen._refuse_camera_raw = lambda data: None
reader._MEMBERS["arrow"] = lambda file, stream: [whole_archive(file, items.Refusal("sidecar", "ignored"))]
rows.Row._item = lambda self, cell, is_main, real=rows.Row._item: real(self, cell._replace(file_name=None), is_main)
"""


def test_files_that_were_refused_or_misread_are_read_once_more(extract, tmp_path, in_workers, monkeypatch):
    files = {
        "a.arrow": arrow(image=[jpeg(0)]),
        "a.zip": deflate64_zip({"1.jpg": jpeg(1)}),
        "a.parquet": parquet(image=[{"bytes": jpeg(2), "path": "cat.jpg"}]),
        "a.tar": plain_tar({"3.jpg": jpeg(3), "3.json": b"{}"}),
        "4.jpg": jpeg(4),
        "empty.jpg": b"",
        "raw.dng": RAW["DNG"],
    }
    crawl = write(tmp_path / "crawl", files)
    with monkeypatch.context() as patch:
        patch.setattr(items, "READER_VERSION", 0)
        in_workers(EARLIER_READER)
        assert extract(crawl).stored == 4
    in_workers("")
    summary = extract(crawl)
    assert (summary.stored, summary.computed, summary.unchanged, summary.new_set_aside) == (5, 2, 3, 0)
    store = FeatureStore(summary.store)
    assert store.catalog().filter(pc.field("status") != catalog.STORED).sort_by("path")["path"].to_pylist() == [
        "a.tar/3.json",
        "empty.jpg",
        "raw.dng",
    ]
    assert len(set(store.hashes(["a.parquet/0", "cat.jpg"]))) == 1
    summary = extract(crawl)
    assert summary.unchanged == summary.seen == 8
