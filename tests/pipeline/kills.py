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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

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
PICTURES = 46
DISTINCT_PICTURES = 40
OTHER_FILES = 2  # a cut JPEG and a sidecar
# For the run's own process and for its worker processes, each of which counts for itself.
KILL_AT_CALL = """
import itertools, os, time
calls = itertools.count()
def killing(call):
    return lambda *a, **k: (os.kill({run}, {sign}), time.sleep(9)) if next(calls) == {call} else call(*a, **k)
os.fsync, os.replace, os.unlink = map(killing, (os.fsync, os.replace, os.unlink))
"""


def forked(job, kill_after=None, kill_at_call=None, sign=signal.SIGKILL):
    """Whether the job ended. It is stopped after some seconds, or at a process's nth change to the disk."""
    if not (child := os.fork()):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        if kill_at_call is not None:
            code = KILL_AT_CALL.format(run=os.getpid(), sign=int(sign), call=kill_at_call)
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
    """Check that the store is sound and agrees with a clean run's contents. Returns how many pictures it has."""
    found = contents(root)
    for path, (*arrays, tags) in found.items():
        for array, expected in zip(arrays, clean[path], strict=False):
            np.testing.assert_allclose(array, expected, atol=0.02 * np.abs(expected).max())
        assert len(tags) == 10
    assert verify(root).problems == []
    return len(found)


class Upkeep(NamedTuple):
    """A command to kill, and how many pictures the store must have after the kill and after a second, whole run."""

    prepare: Callable[[], object]
    job: Callable[[], object]
    after_kill: int  # at least
    in_the_end: int
    disk_changes: int  # about how many the job makes


def kill_upkeep(whole, crawl, folder, clean, chance, kills):
    """Kill a migration, a `forget` and a `merge` at a change to the disk, and then run them again."""
    root = folder / "upkept"
    done = Counter()
    to_forget = [f"{crawl}/{name}" for name in sorted(clean)[3:30]]
    left = {path for path in clean if f"{crawl}/{path}" not in to_forget}

    def shrink():
        with suppress(InputError):  # the killed one may have got as far as leaving nothing to do
            forget(root, source=to_forget)

    def shard_inodes():
        return {path: path.stat().st_ino for path in root.glob("*/*.h5")}

    cases = {
        "migration": Upkeep(
            lambda: to_format_1(root), lambda: forget(root, before="2001-01-01"), PICTURES, PICTURES, 50
        ),
        "forget": Upkeep(lambda: None, shrink, len(left), len(left), 70),
        "merge": Upkeep(lambda: forked(shrink), lambda: merge(whole, root), len(left), PICTURES, 75),
    }
    for name, case in cases.items():
        while done[name, "SIGKILL"] < max(1, kills // 4):
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(whole, root)
            case.prepare()
            shards_before = shard_inodes()
            done[name, "SIGKILL"] += not forked(case.job, kill_at_call=chance.randrange(case.disk_changes))
            assert assert_part_of(root, clean) >= case.after_kill
            assert left <= contents(root).keys()

            assert forked(case.job)
            assert assert_part_of(root, clean) == case.in_the_end
            assert len(pandas.read_parquet(root / "catalog")) == case.in_the_end + OTHER_FILES
            store = FeatureStore(root)
            hashes = set(store.hashes(contents(root)))
            assert all(set(keys_in(store.feature_set(name))) == hashes for name in store.recipes)
            if name == "migration":
                assert shard_inodes() == shards_before
    return done


def assert_complete(root, clean):
    store = FeatureStore(root)
    assert assert_part_of(root, clean) == PICTURES
    assert len(store.catalog()) == PICTURES + OTHER_FILES
    assert [len(store.feature_set(name)) for name in (*SETS, "tags")] == [DISTINCT_PICTURES] * 4
    leftovers = list(root.rglob("*.tmp"))
    assert not leftovers, leftovers


def kill_extract(extract, root, clean, chance, seconds):
    """Stop `extract` six times, at a random time or change to the disk, and then let it finish."""
    done = Counter()
    for _ in range(6):
        sign = signal.SIGINT if chance.random() < 0.15 else signal.SIGKILL
        if sign == signal.SIGINT or chance.random() < 0.5:
            ended = forked(extract, kill_after=chance.uniform(0, seconds), sign=sign)
        else:
            ended = forked(extract, kill_at_call=chance.randrange(45))
        if ended:
            shutil.rmtree(root)
            continue
        done["extract", sign.name] += 1
        if (root / manifest.FILE).exists():
            assert_part_of(root, clean)
    assert forked(extract)
    assert_complete(root, clean)
    return done


def kill_compact(root, clean, chance):
    """Kill `compact` at a random change to the disk, and then let it finish."""
    done = Counter()
    if not forked(lambda: compact(root), kill_at_call=chance.randrange(36)):
        done["compact", "SIGKILL"] += 1
        assert assert_part_of(root, clean) == PICTURES
    assert forked(lambda: compact(root))
    assert_complete(root, clean)
    return done


def main(kills, folder):
    chance = random.Random(0)
    root = folder / "store"
    files = {f"{n:02d}.jpg": jpeg(n % DISTINCT_PICTURES) for n in range(PICTURES)}
    crawl = write(folder / "crawl", files | {"cut.jpg": jpeg(0)[:999], "a.json": b"{}"})
    weights = write_tiny_weights(folder / "weights")

    # Many shards and catalog parts, from few images.
    ledger.FLUSH_SECONDS = 0
    real_tasks = plan.Plan.tasks
    plan.Plan.tasks = lambda self, *_: real_tasks(self, 8)

    def extract():
        pipeline.extract(crawl, root, "vgg16,resnet50,tags", weights=weights, device="cpu", quiet=True)

    started = time.monotonic()
    assert forked(extract)
    seconds = time.monotonic() - started
    clean = contents(root)
    assert len(clean) == PICTURES

    done = Counter()
    while done["extract", "SIGKILL"] < kills:
        shutil.rmtree(root)
        done += kill_extract(extract, root, clean, chance, seconds)
        done += kill_compact(root, clean, chance)
    done += kill_upkeep(root, crawl, folder, clean, chance, kills)
    print(f"{done.total()} kills, nothing lost: {dict(done)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), Path(scratch))
