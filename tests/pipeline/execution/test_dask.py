"""A real `dask scheduler` and real `dask worker` processes, on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from pipeline.execution import dask_cluster
from stores import FeatureStore, InputError
from stores.upkeep.verify import verify
from tests.pipeline.pictures import assert_same, encode, jpeg, scene, write, write_tiny_weights

ROOT = Path(__file__).parents[3]
POISON_WIDTH = 199
POISON = encode(scene(999, POISON_WIDTH))
# Loaded by each worker: shards take a while, and one picture kills the process that decodes it.
PRELOAD = f"""
import os, time
from pipeline.decoding import decoder
from pipeline.networks import runner

def decode(self, jpegs, entries, *outputs, real=decoder.Decoder.__call__):
    if {POISON_WIDTH} in entries["width"]:
        os.kill(os.getpid(), 9)
    return real(self, jpegs, entries, *outputs)
decoder.Decoder.__call__ = decode

def compute(self, *arguments, real=runner.Runner.__call__):
    time.sleep(0.3)
    return real(self, *arguments)
runner.Runner.__call__ = compute
"""
pytestmark = pytest.mark.timeout(400)


def wait_for(condition):
    while not (value := condition()):
        time.sleep(0.02)
    return value


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    from distributed import Client

    folder = write(tmp_path_factory.mktemp("cluster"), {"hazards.py": PRELOAD.encode()})
    with ExitStack() as stack:

        def start(*arguments):
            local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *local, "--scheduler-file", "address.json"]
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)
            stack.callback(dask_cluster.kill_process_group, process)

        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "2", "--memory-limit", "0", "--preload", "hazards.py")
        with Client(scheduler_file=str(folder / "address.json"), set_as_default=False) as client:
            client.wait_for_workers(2)
            client.address = json.loads((folder / "address.json").read_text())["address"]
            yield client


def test_killing_a_worker_and_then_the_client_still_ends_in_a_whole_store(scheduler, extract, tmp_path, tiny_weights):
    files = {f"{number:03d}.jpg": jpeg(number % 150) for number in range(200)}
    crawl, store = write(tmp_path / "crawl", files), tmp_path / "store"
    command = [sys.executable, ROOT / "cli.py", "extract", "--images", crawl, "--store", store, "--device", "cpu"]
    command += ["--features", "resnet50,tags", "--weights", tiny_weights, "--scheduler", scheduler.address]
    worker = next(iter(scheduler.run(os.getpid).values()))
    with subprocess.Popen(command) as client:
        wait_for(lambda: list(store.glob("resnet50/*.h5")) or client.poll() is not None)
        os.kill(worker, 9)
        shards = len(list(store.glob("resnet50/*.h5")))
        wait_for(lambda: len(list(store.glob("resnet50/*.h5"))) > shards or client.poll() is not None)
        client.kill()
    assert client.returncode == -9 and verify(store).problems == []

    summary = extract(crawl, features="resnet50,tags", scheduler=scheduler.address)
    assert summary.stored == 200 and summary.computed < 150 and verify(store).problems == []
    found, alone = FeatureStore(store), FeatureStore(extract(crawl, store=tmp_path / "alone").store)
    assert [len(found.feature_set(name)) for name in found.recipes] == [150] * 3
    assert_same(*(one.features("resnet50", list(files)) for one in (found, alone)))


def test_a_file_that_kills_workers_is_set_aside_alone(scheduler, extract, tmp_path):
    files = {f"{number:02d}.jpg": jpeg(number) for number in range(30)} | {"07.jpg": POISON, "copy.jpg": POISON}
    summary = extract(write(tmp_path / "crawl", files), scheduler=scheduler.address)
    assert (summary.stored, summary.reasons) == (29, {"crashed the worker": 2})
    assert len(FeatureStore(summary.store).arrays("resnet50")) == 29 and verify(summary.store).problems == []


def test_a_worker_with_other_weights_or_no_sight_of_the_store_is_refused(
    scheduler, extract, crawl, tmp_path, monkeypatch
):
    extract(crawl)
    write(crawl, {"new.jpg": jpeg(50)})
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"worker at .* is refused.*weights_hash"):
        patch.setattr("pipeline.specs.files.local_folder", lambda *_: None)  # as if only the worker had them
        extract(crawl, scheduler=scheduler.address, weights=write_tiny_weights(tmp_path / "other", seed=1))
    # This path leads to the store from here, and elsewhere from a worker's folder.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"is refused.*cannot see"):
        extract(crawl, store="/proc/self/cwd/store", scheduler=scheduler.address)


def test_local_workers_listen_on_loopback_only_and_end_with_the_run():
    before = set(psutil.Process().children(recursive=True))
    with dask_cluster.start_local_cluster(1, "cpu"):
        started = set(psutil.Process().children(recursive=True)) - before
        sockets = [
            c for process in (psutil.Process(), *started) for c in process.net_connections() if c.status == "LISTEN"
        ]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert all(process.status() == "zombie" for process in psutil.wait_procs(started, timeout=2)[1])


def test_each_worker_is_pinned_to_its_own_gpu(monkeypatch):
    monkeypatch.setattr("pipeline.networks.device.usable_gpus", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert dask_cluster.assign_gpus(3, None) == ["0", "1", "0"]
    assert dask_cluster.assign_gpus(2, "cpu") == ["", ""]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert dask_cluster.assign_gpus(2, "cuda") == ["5", "7"]


@pytest.mark.gpu
def test_two_workers_on_a_gpu(extract, tmp_path):
    files = {f"{number}.jpg": jpeg(number) for number in range(40)}
    crawl = write(tmp_path / "crawl", files)
    runs = [extract(crawl, store=tmp_path / str(workers), device="cuda", workers=workers) for workers in (None, 2)]
    assert_same(*(FeatureStore(run.store).features("resnet50", list(files)) for run in runs))
