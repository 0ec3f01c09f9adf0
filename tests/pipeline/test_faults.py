"""Kills, full disks and failing stages end a run without losing anything."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from pipeline import repair
from pipeline.execution import ledger, plan
from stores import DamagedStore, FeatureStore, Pool5Error, manifest
from stores.upkeep.verify import verify
from tests.pipeline.helpers import command
from tests.pipeline.inputs.test_inputs import tar
from tests.pipeline.pictures import encode, jpeg, scene, write

NAMES = [f"{number}.jpg" for number in range(6)]
pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def small_tasks(monkeypatch):
    real = plan.Plan.tasks
    monkeypatch.setattr(plan.Plan, "tasks", lambda self, *_: real(self, 2))
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 0)


def test_kills_lose_nothing():
    command = [sys.executable, "-m", "tests.pipeline.kills", "6"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "nothing lost" in done.stdout, done.stderr


FULL_DISK = """
import itertools, os
def fsync(descriptor, real=os.fsync, calls=itertools.count()):
    if next(calls) >= {}:
        raise OSError(28, "No space left on device")
    real(descriptor)
os.fsync = fsync
"""


@pytest.mark.parametrize(
    ("where", "room"), [*(("here", n) for n in (1, 8, 14, 20, 26, 32, 38)), *(("workers", n) for n in range(3))]
)
def test_a_disk_that_fills_up_loses_nothing(
    where, room, extract, crawl, tmp_path, small_tasks, monkeypatch, in_workers
):
    expected = FeatureStore(extract(crawl, store=tmp_path / "clean").store).features("resnet50", NAMES)
    manifest.create(tmp_path / "store")
    with monkeypatch.context() as patch, pytest.raises(Pool5Error, match="is full"):
        patch.setattr(os, "fsync", os.fsync)  # so that it is put back
        (exec if where == "here" else in_workers)(FULL_DISK.format(room))
        extract(crawl)
    in_workers("")
    assert verify(tmp_path / "store").problems == []
    np.testing.assert_array_equal(FeatureStore(extract(crawl).store).features("resnet50", NAMES), expected)


@pytest.mark.parametrize(
    ("where", "stage", "error", "message"),
    [
        ("workers", "pipeline.execution.tasks.run.read", "MemoryError()", r"Out of memory \(on the host\)"),
        ("workers", "pipeline.execution.tasks.write.write_shard", "OSError(5, 'Input/output error')", "Input/output"),
        ("workers", "pipeline.tags.tagging.write", "ValueError('tagging')", "tagging"),
        ("here", "pipeline.decoding.dali.Dali._build", "MemoryError()", "Out of memory"),
        ("here", "pipeline.networks.backbone.Backbone.__call__", "RuntimeError('out of memory')", "GPU ran out of"),
        ("here", "pipeline.execution.tasks.services.Services.compute", "ValueError('computing')", "computing"),
        ("here", "stores.catalog.writer.CatalogWriter.put", "OSError(30, 'Read-only')", "Read-only"),
    ],
)
def test_a_failure_in_any_stage_ends_the_run_and_blames_no_file(
    where, stage, error, message, extract, crawl, small_tasks, in_workers
):
    write(crawl, {f"{number}.png": encode(scene(number), "PNG") for number in range(10)})
    code = f"from unittest import mock; mock.patch({stage!r}, side_effect={error}).start()"
    with ExitStack() as stack, pytest.raises(Exception, match=message):
        stack.callback(mock.patch.stopall)
        (exec if where == "here" else in_workers)(code)
        extract(crawl, features="tags")
    in_workers("")
    summary = extract(crawl, features="tags")
    assert (summary.stored, summary.set_aside) == (16, 0)
    assert verify(summary.store).problems == []


@pytest.mark.parametrize("packed", [False, True])
def test_sigterm_gives_finished_shards_their_rows_and_prints_the_counts(
    packed, extract, tmp_path, tiny_weights, in_workers, monkeypatch
):
    files = {f"{number:02d}.jpg": jpeg(number) for number in range(40)}
    crawl, store = write(tmp_path / "crawl", {"a.tar": tar(files)} if packed else files), tmp_path / "store"
    monkeypatch.setattr("pipeline.execution.local.own_cores", lambda: 1)  # shards of 32
    in_workers(f"""
        import os, signal, pipeline.execution.tasks.write as writing
        def write(folder, hashes, *arrays, real=writing.write_shard):
            if len(hashes) < 32:
                os.kill({os.getpid()}, signal.SIGTERM)
                signal.pause()
            real(folder, hashes, *arrays)
        writing.write_shard = write
    """)
    options = ["--store", store, "--features", "resnet50", "--weights", tiny_weights, "--device", "cpu", "--json"]
    result = command("extract", "--images", crawl, *options)
    assert result.exit_code == 1 and json.loads(result.stdout)["computed"] == 32
    assert len(FeatureStore(store).features("resnet50", list(files)[:32])) == 32 and verify(store).problems == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    in_workers("")
    summary = extract(crawl)
    assert (summary.computed, summary.stored, len(FeatureStore(store).catalog())) == (8, 40, 40)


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
