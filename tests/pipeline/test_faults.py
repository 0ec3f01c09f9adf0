import errno
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import repair
from pipeline.execution import ledger, plan
from stores import DamagedStore, FeatureStore, Pool5Error
from stores.upkeep.verify import verify
from tests.pipeline.pictures import encode, jpeg, scene, write

NAMES = [f"{number}.jpg" for number in range(6)]
pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def small_tasks(monkeypatch):
    real = plan.Plan.tasks
    monkeypatch.setattr(plan.Plan, "tasks", lambda self: real(self, 2))
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 0)


def test_kills_lose_nothing():
    command = [sys.executable, "-m", "tests.pipeline.kills", "6"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "nothing lost" in done.stdout, done.stderr


@pytest.mark.parametrize("room", range(0, 15, 2))
def test_a_disk_that_fills_up_loses_nothing(room, extract, crawl, tmp_path, small_tasks, monkeypatch):
    expected = FeatureStore(extract(crawl, store=tmp_path / "clean").store).features("resnet50", NAMES)
    real, calls = os.fsync, itertools.count()

    def fsync(descriptor):
        if next(calls) > room + 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(Pool5Error, match="is full"):
        patch.setattr(os, "fsync", fsync)
        extract(crawl)
    assert verify(tmp_path / "store").problems == []
    np.testing.assert_array_equal(FeatureStore(extract(crawl).store).features("resnet50", NAMES), expected)


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        ("pipeline.decoding.screen.screen", MemoryError(), "Out of memory"),
        ("pipeline.decoding.pillow._orientation", OSError("out of memory when reading image file"), "Out of memory"),
        ("pipeline.decoding.dali.Dali._build", RuntimeError("no driver"), "no driver"),
        ("pipeline.networks.backbone.Backbone.__call__", torch.OutOfMemoryError(), "GPU ran out of memory"),
        ("pipeline.execution.worker.write_shard", OSError(errno.EIO, "Input/output error"), "Input/output"),
        ("pipeline.tags.tagging.write", ValueError("tagging"), "tagging"),
        ("stores.catalog.append", OSError(errno.EROFS, "Read-only"), "Read-only"),
    ],
)
def test_a_failure_in_any_stage_ends_the_run_and_blames_no_file(
    stage, error, message, extract, crawl, small_tasks, monkeypatch
):
    def fail(*arguments):
        raise error

    write(crawl, {f"{number}.png": encode(scene(number), "PNG") for number in range(30)})
    with monkeypatch.context() as patch, pytest.raises(Exception, match=message):
        patch.setattr(stage, fail)
        extract(crawl, features="tags")
    summary = extract(crawl, features="tags")
    assert (summary.stored, summary.set_aside) == (36, 0)
    assert verify(summary.store).problems == []


@pytest.mark.gpu
def test_a_gpu_that_runs_out_of_memory(extract, crawl):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(Pool5Error, match="GPU ran out of memory"):
            extract(crawl, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert extract(crawl, device="cuda").stored == 6


def test_a_reader_beside_a_writer_sees_only_whole_rows(extract, crawl, small_tasks):
    store = FeatureStore(extract(crawl).store)
    write(crawl, {f"new {number}.jpg": jpeg(number) for number in range(10, 50)})
    seen = {}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(extract, crawl)
        while not running.done():
            paths = store.catalog(["path"])["path"].to_pylist()
            seen |= dict(zip(paths, store.features("resnet50", paths), strict=True))
    assert running.result().computed == 40
    np.testing.assert_array_equal(store.features("resnet50", list(seen)), list(seen.values()))


def test_repair_and_extract_restore_a_damaged_store(extract, crawl, small_tasks):
    store = FeatureStore(extract(crawl, features=None).store)
    expected, tags = store.features("resnet50", NAMES), store.tags(NAMES)
    short, gone, _ = sorted(store.root.glob("resnet50/*.h5"))
    os.truncate(short, short.stat().st_size - 1)
    gone.unlink()
    next(store.root.glob("tags/*.parquet")).write_bytes(b"junk")
    (store.root / "vocabularies/tags.safetensors").unlink()
    with pytest.raises(DamagedStore, match=short.name):
        repair.check(store.root)
    repair.check(store.root, repair=True)
    assert FeatureStore(store.root).tags(NAMES) == tags
    assert extract(crawl, features=None).computed == 3
    np.testing.assert_allclose(FeatureStore(store.root).features("resnet50", NAMES), expected, atol=0.05)
    assert "sound" in repair.check(store.root)
