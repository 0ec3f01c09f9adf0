"""Kills runs at random points, and checks the store after each. `python -m tests.pipeline.kills 200` is the long form.

Runs are forked from this process once it has imported everything, so that kills land in the work.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas

import pipeline
import pipeline.decoding.dali
import pipeline.execution.local
import pipeline.networks.engine
from pipeline.execution import ledger, plan, processes
from pipeline.forget import forget
from pipeline.merge import merge
from stores import FeatureStore, InputError, manifest
from stores.upkeep.compact import compact
from stores.upkeep.verify import verify
from tests.builders import keys_in, to_format_1
from tests.pipeline.pictures import jpeg, write, write_tiny_weights

SETS = ("vgg16", "resnet50", "siglip")
# For the run's own process and for its worker processes, each of which counts for itself.
DEADLY = """
import itertools, os, time
calls = itertools.count()
def deadly(call):
    return lambda *a, **k: (os.kill({run}, {sign}), time.sleep(9)) if next(calls) == {call} else call(*a, **k)
os.fsync, os.replace, os.unlink = map(deadly, (os.fsync, os.replace, os.unlink))
"""


def forked(job, kill_after=None, kill_at_call=None, sign=signal.SIGKILL):
    """Whether the job ended. It is stopped after some seconds, or at a process's nth change to the disk."""
    if not (child := os.fork()):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        if kill_at_call is not None:
            code = DEADLY.format(run=os.getpid(), sign=int(sign), call=kill_at_call)
            exec(code, {})
            processes.PROGRAM = code + processes.PROGRAM
        try:
            job()
        except KeyboardInterrupt:
            os._exit(130)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, sign)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 130, -sign), code
    return code == 0


def contents(root):
    """Each stored file's features and tags."""
    store = FeatureStore(root)
    paths = [row["path"] for row in store.catalog().to_pylist() if row["status"] == "stored"]
    columns = [store.features(name, paths) for name in SETS] + [store.tags(paths)] if paths else []
    return dict(zip(paths, zip(*columns, strict=True), strict=True))


def assert_part_of(root, clean):
    found = contents(root)
    for path, (*arrays, tags) in found.items():
        for array, expected in zip(arrays, clean[path], strict=False):
            np.testing.assert_allclose(array, expected, atol=0.02 * np.abs(expected).max())
        assert len(tags) == 10
    assert verify(root).problems == []
    return len(found)


def upkeep(whole, crawl, folder, clean, chance, kills):
    """Kill a migration, a `forget` and a `merge` at a change to the disk, and then run them again."""
    root, done = folder / "upkept", Counter()
    doomed = [f"{crawl}/{name}" for name in sorted(clean)[3:30]]
    left = {path: row for path, row in clean.items() if f"{crawl}/{path}" not in doomed}

    def shrink():
        with suppress(InputError):  # the killed one may have got as far as leaving nothing to do
            forget(root, source=doomed)

    jobs = {
        "migration": (lambda: to_format_1(root), lambda: forget(root, before="2001-01-01"), 46, 46, 50),
        "forget": (lambda: None, shrink, len(left), len(left), 70),
        "merge": (lambda: forked(shrink), lambda: merge(whole, root), len(left), 46, 75),
    }
    for name, (prepare, job, at_least, in_the_end, changes) in jobs.items():
        while done[name, "SIGKILL"] < max(1, kills // 4):
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(whole, root)
            prepare()
            shards = {path: path.stat().st_ino for path in root.glob("*/*.h5")}
            done[name, "SIGKILL"] += not forked(job, kill_at_call=chance.randrange(changes))
            assert assert_part_of(root, clean) >= at_least and left.keys() <= contents(root).keys()
            assert forked(job)
            assert assert_part_of(root, clean) == in_the_end == len(pandas.read_parquet(root / "catalog")) - 2
            store = FeatureStore(root)
            hashes = set(store.hashes(contents(root)))
            assert all(set(keys_in(store.feature_set(name))) == hashes for name in store.recipes)
            assert name != "migration" or shards == {path: path.stat().st_ino for path in root.glob("*/*.h5")}
    return done


def main(kills, folder):
    chance, root = random.Random(0), folder / "store"
    files = {f"{n:02d}.jpg": jpeg(n % 40) for n in range(46)} | {"cut.jpg": jpeg(0)[:999], "a.json": b"{}"}
    crawl, weights = write(folder / "crawl", files), write_tiny_weights(folder / "weights")
    tasks, ledger.FLUSH_SECONDS = plan.Plan.tasks, 0
    plan.Plan.tasks = lambda self, *_: tasks(self, 8)  # many shards and catalog parts from few images

    def extract():
        pipeline.extract(crawl, root, "vgg16,resnet50,tags", weights=weights, device="cpu", quiet=True)

    started = time.monotonic()
    assert forked(extract)
    seconds, clean, done = time.monotonic() - started, contents(root), Counter()
    assert len(clean) == 46
    while done["extract", "SIGKILL"] < kills:
        shutil.rmtree(root)
        for job in (extract, lambda: compact(root)):
            for _ in range(6 if job is extract else 1):
                sign = signal.SIGINT if chance.random() < 0.15 else signal.SIGKILL
                if job is extract and (sign == signal.SIGINT or chance.random() < 0.5):
                    ended = forked(job, kill_after=chance.uniform(0, seconds), sign=sign)
                else:
                    sign, ended = (
                        signal.SIGKILL,
                        forked(job, kill_at_call=chance.randrange(45 if job is extract else 36)),
                    )
                if ended and job is extract:
                    shutil.rmtree(root)
                if ended:
                    continue
                done["extract" if job is extract else "compact", sign.name] += 1
                if (root / manifest.FILE).exists():
                    assert assert_part_of(root, clean) == 46 or job is extract
            assert forked(job)
            assert assert_part_of(root, clean) == 46 and len(FeatureStore(root).catalog()) == 48
            assert [len(FeatureStore(root).feature_set(name)) for name in (*SETS, "tags")] == [40] * 4
            assert not list(root.rglob("*.tmp"))
    done += upkeep(root, crawl, folder, clean, chance, kills)
    print(f"{done.total()} kills, nothing lost: {dict(done)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), Path(scratch))
