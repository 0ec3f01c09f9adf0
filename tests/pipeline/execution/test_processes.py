"""Worker processes: calls to them, their deaths, and the cores that they get."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pipeline.execution import cores
from pipeline.execution.processes import ProcessDied, ProcessLauncher
from pipeline.execution.tasks.services import Services
from pipeline.execution.worker import Worker
from pipeline.networks.engine import Engine
from stores import FeatureStore, Pool5Error
from stores.upkeep.verify import verify
from tests.pipeline.execution.calls import add_up, count_then_fail, fail
from tests.pipeline.pictures import encode, jpeg, scene, write

pytestmark = pytest.mark.timeout(120)
POISON = encode(scene(0, 77), "PNG")
# What a decoder does when it meets that picture.
MEETS_POISON = """
import os, resource, signal
from pipeline.decoding import pillow
from pipeline.execution import guard
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guard.SECONDS, guard.MEMORY_BYTES = 3, 200_000_000
def resized(data, header, sides, real=pillow.resized):
    if header.width == 77:
        {}
    return real(data, header, sides)
pillow.resized = resized
"""


@pytest.fixture
def launcher():
    with closing(ProcessLauncher()) as launcher:
        yield launcher


def test_each_child_has_its_own_answers_and_memory(launcher):
    def ask(count):
        with closing(launcher.start()) as child:
            total = child.call(add_up, count, services=SimpleNamespace(double=lambda number: 2 * number))
            return total, os.pread(child.memory, 9, 0)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(9))) == [(n * (n - 1), b"%d" % n) for n in range(9)]


def test_a_childs_error_is_raised_and_its_death_is_named(launcher):
    with closing(launcher.start()) as child:
        with pytest.raises(ValueError, match="no"):
            child.call(fail, "raise")
        with pytest.raises(ProcessDied, match="SIGKILL"):
            child.call(fail, "die")


def test_a_loop_in_a_child_gives_each_value_on_demand_and_then_its_error(launcher):
    with closing(launcher.start()) as child:
        values = child.iterate(count_then_fail, 3)
        for number in range(3):
            assert next(values) == number and os.pread(child.memory, 9, 0) == b"%d" % number
        with pytest.raises(ValueError, match="no"):
            next(values)


def test_arrow_can_be_kept_from_importing_pandas_which_still_works_afterwards():
    script = """
import sys, pyarrow
from pipeline.execution.imports import import_worker_modules
import_worker_modules()
table = pyarrow.table({"a": [1]})
assert "pandas" not in sys.modules
assert table.to_pandas()["a"].tolist() == [1]
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize(
    ("deed", "reason"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed the decoder: SIGSEGV"),
        ("signal.pause()", "crashed the decoder: it was still at work"),
        ("bytearray(300_000_000)", "too large: its decoder ran out of memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "too large: this machine ran out of memory"),
    ],
)
def test_a_decoder_that_crashes_hangs_or_swells_costs_only_its_file(deed, reason, extract, tmp_path, in_workers):
    # Shards are written before the poison is met, and a copy of one of their pictures comes after it.
    files = {f"{number:03d}.jpg": jpeg(number) for number in range(70)} | {"poison.png": POISON, "z.jpg": jpeg(0)}
    crawl, before = write(tmp_path / "crawl", files), psutil.Process().children()
    in_workers(MEETS_POISON.format(deed))
    summary = extract(crawl)
    store = FeatureStore(summary.store)
    assert (summary.seen, summary.stored, summary.computed, summary.to_retry) == (72, 71, 70, 1)
    assert store.catalog()["reason"].drop_null()[0].as_py().startswith(reason)
    assert len(store.arrays("resnet50")) == 70 and verify(store.root).problems == []
    assert set(psutil.Process().children()) <= set(before)
    in_workers("")
    assert extract(crawl).computed == 1


def test_a_process_that_is_killed_between_decoders_blames_no_file(extract, crawl, in_workers):
    in_workers("import os, pipeline.execution.tasks.write as w; w.write_shard = lambda *_: os.kill(os.getpid(), 9)")
    with pytest.raises(Pool5Error, match="Out of memory"):
        extract(crawl)


def test_ctrl_c_ends_a_run_whose_decoder_is_stuck(extract, crawl, in_workers):
    write(crawl, {"poison.png": POISON})
    in_workers(MEETS_POISON.format(f"signal.alarm(0); os.kill({os.getpid()}, signal.SIGINT); signal.pause()"))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            extract(crawl)
    finally:
        signal.signal(signal.SIGINT, before)


def test_nothing_goes_through_dev_shm(launcher):
    with closing(launcher.start()) as child:
        for descriptor in (child.memory, launcher.common_memory):
            assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:")


def test_children_leave_the_users_script_and_folder_alone_and_end_with_a_killed_parent(tmp_path):
    script = """
import os, socket
from pipeline.execution.processes import ProcessLauncher
socket.setdefaulttimeout(0.001)
launcher = ProcessLauncher()
child = launcher.start()
print("started", child.call(callable), flush=True)
os.kill(os.getpid(), 9)
"""
    write(tmp_path, {"scripts/mine.py": script.encode(), "pickle.py": b"raise SystemExit(3)"})
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    # The children share stderr, so this returns only once they have ended.
    done = subprocess.run([sys.executable, "scripts/mine.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (-9, b"started False\n", b"")


@pytest.mark.parametrize(
    ("neighbours", "quota", "share"),
    [
        ([], 16, 16),
        ([range(16)] * 3, 16, 4),  # four workers on the same cores
        ([range(16, 32), range(32, 48), range(48, 64)], 16, 16),  # Slurm has given each its own
        ([range(16)], 4, 2),  # in a container
    ],
)
def test_cores_are_divided_once(neighbours, quota, share, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: list(range(16)))
    monkeypatch.setattr("dask.system.cpu_count", lambda: quota)
    assert cores.own_cores(neighbours) == share


def test_a_worker_that_is_closed_under_a_running_task_keeps_its_engine_until_that_ends(extract, crawl, monkeypatch):
    """As a Dask worker is. Its memory must not be unpinned under a copy, or pinned again afterwards."""
    events, workers, real = [], set(), Services.compute
    monkeypatch.setattr(Worker, "run", lambda self, task, real=Worker.run: workers.add(self) or real(self, task))
    monkeypatch.setattr(Engine, "close", lambda self, real=Engine.close: events.append("closed") or real(self))

    def compute(self, *arguments):
        (worker,) = workers
        worker.close()
        worker.close = lambda: None
        events.append("computing")
        return real(self, *arguments)

    monkeypatch.setattr(Services, "compute", compute)
    with pytest.raises(Pool5Error, match="has ended"):
        extract(crawl)
    assert events == ["computing", "closed"]
