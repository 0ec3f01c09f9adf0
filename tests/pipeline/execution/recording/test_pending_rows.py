import pickle

import pyarrow as pa

from pipeline.execution.recording.pending_rows import PendingRows
from pipeline.items import File, Item, to_table


def as_from_dask(table):
    """The same table, in buffers that start at odd addresses."""
    buffers = []
    data = pickle.dumps(table, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[pa.py_buffer(b" " + bytes(buffer)).slice(1) for buffer in buffers])


def test_an_interrupted_dask_run_keeps_its_computed_rows_quietly(capfd):
    items = [Item(File("/crawl", name, 1, 0, 7), name, 1, content_hash=name[0] * 32) for name in ("a.jpg", "b.jpg")]
    items[0].computed = True
    assert PendingRows(()).salvage({0: as_from_dask(to_table(items))})["path"].to_pylist() == ["a.jpg"]
    assert not capfd.readouterr().err
