import os
import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from pipeline.decoding import pillow
from pipeline.execution.processes import Processes
from pipeline.items import Refusal
from stores import FeatureStore, Pool5Error
from tests.pipeline.pictures import encode, scene, write

pytestmark = pytest.mark.timeout(120)
POISON = encode(scene(0), "PNG")


def obey(data, suffix=b""):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if data.startswith(b"SIG"):
        os.kill(os.getpid(), signal.Signals[data.decode()])
    if data == b"refuse":
        raise Refusal("no", "ignored", retry=True)
    if data == b"memory":
        raise MemoryError("none left")
    return data + suffix


def resized_or_crash(data, *arguments):
    return obey(b"SIGSEGV") if data == POISON else pillow.resized(data, *arguments)


def interrupt_and_hang(*arguments):
    os.kill(os.getppid(), signal.SIGINT)
    signal.pause()


@pytest.fixture
def processes():
    with closing(Processes()) as processes:
        yield processes


def test_each_thread_gets_its_own_answers(processes):
    chance = random.Random(0)
    calls = [[chance.randbytes(chance.choice([0, 9, 70_000, 1_500_000])) for _ in range(n % 5)] for n in range(30)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda files: processes.map(obey, files, b"!"), calls))
    assert answers == [[file + b"!" for file in files] for files in calls]


def test_a_send_that_is_cut_short_is_completed(processes, monkeypatch):
    monkeypatch.setattr("socket.socket.sendmsg", lambda self, parts: self.send(b"".join(parts)[:-5]))
    assert processes.map(obey, [b"first", b"second"]) == [b"first", b"second"]


def test_a_refusal_or_a_crash_costs_only_its_file(processes):
    first, refused, crashed, last = processes.map(obey, [b"a", b"refuse", b"SIGSEGV", b"b"])
    assert (first, last) == (b"a", b"b")
    assert (str(refused), refused.status, refused.retry) == ("no", "ignored", True)
    assert (str(crashed), crashed.retry) == ("crashed the decoder: SIGSEGV", True)


@pytest.mark.parametrize(
    ("data", "error"), [(b"memory", MemoryError), (b"SIGKILL", MemoryError), (b"SIGTERM", Pool5Error)]
)
def test_a_fault_of_the_machine_blames_no_file(data, error, processes):
    with pytest.raises(error):
        processes.map(obey, [data])
    assert processes.map(obey, [b"a"]) == [b"a"]


def test_a_run_survives_a_crashing_decoder_and_leaves_no_process(extract, crawl, monkeypatch):
    write(crawl, {"poison.png": POISON, "sound.png": encode(scene(1), "PNG")})
    before = psutil.Process().children()
    with monkeypatch.context() as patch:
        patch.setattr(pillow, "resized", resized_or_crash)
        summary = extract(crawl)
    assert (summary.stored, summary.reasons) == (7, {"crashed the decoder": 1})
    assert set(psutil.Process().children()) <= set(before)
    assert len(FeatureStore(extract(crawl).store).arrays("resnet50")) == 8


def test_ctrl_c_ends_a_run_whose_decoder_is_stuck(extract, crawl, monkeypatch):
    write(crawl, {"poison.png": POISON})
    monkeypatch.setattr(pillow, "resized", interrupt_and_hang)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            extract(crawl)
    finally:
        signal.signal(signal.SIGINT, before)


def test_children_leave_the_users_script_and_folder_alone_and_end_with_a_killed_parent(tmp_path):
    script = """
import os, socket
from pipeline.execution.processes import Processes
socket.setdefaulttimeout(0.001)
processes = Processes()
print("started", processes.map(len, [b"abc"]), flush=True)
os.kill(os.getpid(), 9)
"""
    write(tmp_path, {"scripts/mine.py": script.encode(), "pickle.py": b"raise SystemExit(3)"})
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    # The children share stderr, so this returns only once they have ended.
    done = subprocess.run([sys.executable, "scripts/mine.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (-9, b"started [3]\n", b"")
