"""Random sequences of crawl changes, extract, signals and every kind of upkeep, against a model of the store.

After every step, no path gives another picture's features, nothing removed can be read, and nothing else is lost.
`python -m tests.pipeline.store_model 20 100` is the long form: 20 seeds of 100 steps. Each run is forked from this
process, which has imported everything and computed nothing.
"""

import io
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import repair
from pipeline.forget import forget
from pipeline.merge import merge
from pipeline.remove import remove
from stores import FeatureStore, InputError, Pool5Error
from stores.keys import content_hash
from stores.upkeep.compact import compact
from stores.upkeep.verify import verify
from tests.builders import keys_in, to_format_1
from tests.pipeline.pictures import jpeg, write, write_tiny_weights

SET = "resnet50"
PICTURES = {content_hash(data): data for data in map(jpeg, range(60))}
PATHS = ["0.jpg", "1.jpg", "2.jpg", "3.jpg", "a.tar/4.jpg", "a.tar/5.jpg", "a.tar/6.jpg"]
EMPTY = None


def tar_of(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def extract(crawl, root, weights, sign=None, at_once=False):
    """Run `extract` in a child. It gets `sign` at once, or when it has written a shard. Returns whether it finished."""
    shards = set(root.glob(f"{SET}/*.h5"))
    if not (child := os.fork()):
        os.setpgid(0, 0)
        try:
            pipeline.extract(crawl, root, SET, weights=weights, device="cpu", max_set_aside=1, quiet=True)
        except BaseException:
            if not sign:
                traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if sign:
        time.sleep(0.02)
        while not at_once and set(root.glob(f"{SET}/*.h5")) == shards and not _has_ended(child):
            time.sleep(0.0005)
        os.kill(child, sign)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # as a scheduler clears up what a job started
    return os.waitpid(child, 0)[1] == 0


def _has_ended(child):
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None


class StoreModel:
    """A crawl and its store, beside plain dictionaries and sets of what they should hold."""

    def __init__(self, folder, seed, weights, reference):
        self.crawl = folder / "crawl"
        self.root = folder / "store"
        self.weights = weights
        self.reference = reference  # each picture's right features, by hash
        self.chance = random.Random(seed)
        self.events = Counter()
        anchor, *self.unused = PICTURES
        self.disk = {"anchor.jpg": anchor}  # never changed or removed, so that every run has a picture
        self.stored = {}  # by path, as the last run saw it
        self.earlier = defaultdict(set)  # by path, the hashes that it had before
        self.maybe_computed = defaultdict(set)  # by path, what an interrupted run may have computed
        self.held = set()  # the hashes that must have features
        self.removed = set()
        write(self.crawl, {"anchor.jpg": PICTURES[anchor]})
        self.put({path: self.unused.pop() for path in PATHS})
        self.extract()

    def put(self, changes, deleted=()):
        self.disk = {path: key for path, key in (self.disk | changes).items() if path not in deleted}
        data = {path: PICTURES.get(key, b"") for path, key in self.disk.items()}
        for path in [*changes, *deleted]:
            if path.startswith("a.tar/"):
                members = {name.removeprefix("a.tar/"): data[name] for name in data if name.startswith("a.tar/")}
                write(self.crawl, {"a.tar": tar_of({"notes.txt": b"text", **members})})
            elif path in data:
                write(self.crawl, {path: data[path]})
            else:
                (self.crawl / path).unlink(missing_ok=True)

    def new_picture(self):
        return self.unused.pop() if self.unused else self.chance.choice(list(PICTURES)[1:])

    def change(self):
        path, other = self.chance.sample(PATHS, 2)
        kind = self.chance.choice(["overwrite", "renumber", "renumber", "swap", "repost", "return", "empty", "delete"])
        if kind == "delete":
            return self.put({}, [path])
        changes = {
            "overwrite": lambda: {path: self.new_picture()},
            "renumber": lambda: {path: self.new_picture(), other: self.disk.get(path)},
            "swap": lambda: {path: self.disk.get(other), other: self.disk.get(path)},
            "repost": lambda: {path: self.disk.get(other)},
            "return": lambda: {path: self.chance.choice(sorted(self.removed) or [EMPTY])},
            "empty": lambda: {path: EMPTY},
        }
        self.put(changes[kind]())

    def record_seen(self, path):
        if self.stored.get(path):
            self.earlier[path].add(self.stored[path])
        self.stored[path] = self.disk[path]

    def extract(self):
        assert extract(self.crawl, self.root, self.weights)
        self.record_whole_run()

    def record_whole_run(self):
        for path in self.disk:
            self.record_seen(path)
        self.held |= set(self.disk.values()) - self.removed - {EMPTY}

    def interrupt(self):
        """The run may have got anywhere, so the model takes from the store whatever lies between before and after."""
        self.put({self.chance.choice(PATHS): self.new_picture()})
        sign = self.chance.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGKILL])
        finished = extract(self.crawl, self.root, self.weights, sign, at_once=self.chance.random() < 0.2)
        self.events[f"stopped by {sign.name}"] += not finished
        store = FeatureStore(self.root)
        rows = {row["path"]: row["content_hash"] for row in store.catalog().to_pylist()}
        for path, key in self.disk.items():
            self.maybe_computed[path].add(key)
            if path in rows and rows[path] == key:
                self.record_seen(path)
        self.held |= set(keys_in(store.arrays(SET))) & set(self.disk.values()) - self.removed

    def remove(self):
        changed = [path for path in PATHS if self.disk.get(path) != self.stored.get(path)]
        path = self.chance.choice(PATHS + 2 * changed + [path for path in PATHS if self.earlier[path]])
        stored, on_disk = self.stored.get(path), self.disk.get(path)
        elsewhere = {key for files in (self.stored, self.disk) for other, key in files.items() if other != path}
        meant = ({stored, on_disk} | (self.earlier[path] - elsewhere)) - {EMPTY} - self.removed
        moved = any(key == stored != self.stored.get(other) for other, key in self.disk.items() if other != path)
        is_unclear = bool(stored and on_disk and stored != on_disk and moved and stored not in self.removed)
        try:
            result = remove(self.chance.choice([path, os.path.basename(path), f"{self.crawl}/{path}"]), self.root)
        except InputError:
            assert is_unclear or not meant
            self.events["refused"] += 1
            return
        erased = {content.content_hash for content in result.erased + result.blocked} - self.removed
        assert not is_unclear and meant <= erased <= meant | (self.maybe_computed[path] - elsewhere)
        self.events["kept"] += len(result.kept)
        self.erase(erased)

    def remove_by_hash(self):
        key = self.chance.choice(sorted(self.held - {self.disk["anchor.jpg"]}) + self.unused[-1:] or ["0" * 32])
        remove(key, self.root)
        self.erase({key})

    def erase(self, keys):
        self.removed |= keys
        self.held -= keys

    def forget(self):
        """A file or the archive, or else whatever has gone from the disk."""
        file = self.chance.choice([*PATHS[:4], "a.tar", None])
        gone = [path for path in self.stored if not (self.crawl / path.split("/")[0]).exists()]
        dropped = [path for path in self.stored if path.split("/")[0] == file] if file else gone
        if not dropped:
            return
        forget(self.root, source=self.crawl / file) if file else forget(self.root, missing=True)
        were_named = {key for path in dropped for key in (self.stored.pop(path), *self.earlier.pop(path, ()))}
        named = set(self.stored.values()).union(*self.earlier.values())
        self.held -= were_named - named
        unlisted = (
            set().union(*(keys for path, keys in self.maybe_computed.items() if path.split("/")[0] == file)) - named
        )
        self.held -= unlisted - set(keys_in(FeatureStore(self.root).arrays(SET)))  # a killed run's may go too

    def merge(self):
        """Another store has seen the crawl as it is now, and has removed a picture that this one may have."""
        other = self.root.with_name("other")
        assert extract(self.crawl, other, self.weights)
        key = self.chance.choice(list(PICTURES)[1:])
        remove(key, other)
        merge(other, self.root)
        shutil.rmtree(other)
        self.erase({key})
        self.record_whole_run()

    def migrate(self):
        """The store is as format 1 had it, until the next step that writes."""
        to_format_1(self.root)

    def compact(self):
        compact(self.root)

    def repair(self):
        harm = self.chance.choice(["shard", "catalog", "removals", "manifest", "unmount", "index"])
        folder = self.root / SET
        if harm == "shard":
            shard = self.chance.choice([shard for shard, _ in FeatureStore(self.root).arrays(SET).distinct()] or [None])
            if shard:
                os.truncate(shard.path, shard.size - 1)
                self.held.discard(shard.keys[-1].decode())
        elif harm == "catalog":
            path = max(self.root.glob("catalog/*.parquet"))
            os.truncate(path, path.stat().st_size - 1)
        elif harm == "index":
            for path in self.root.glob(".index/*/*.keys"):
                os.truncate(path, path.stat().st_size - 1)
        elif harm == "unmount":
            folder.rename(self.root.parent / "unmounted")
            repair.check(self.root, repair=True)
            (self.root.parent / "unmounted").rename(folder)
        else:
            (self.root / ("removed.txt" if harm == "removals" else "store.json")).unlink(missing_ok=True)
        repair.check(self.root, repair=True)

    def check(self):
        store = FeatureStore(self.root)
        assert set(keys_in(store.arrays(SET))) == self.held
        expected = {key: key for key in self.held | self.removed} | {path: self.stored.get(path) for path in PATHS}
        for reference, key in expected.items():
            if key in self.held:
                found = store.features(SET, [reference])[0]
                np.testing.assert_allclose(found, self.reference[key], atol=0.02 * found.max())
            else:
                with pytest.raises(Pool5Error):
                    store.features(SET, [reference])
        for path in self.root.rglob("*.h5*"):  # those set aside included
            data = path.read_bytes()
            assert not any(key.encode() in data for key in self.removed), path
        assert not (problems := verify(self.root).problems), problems


def main(seeds, steps, folder):
    import_module("pipeline.networks.engine")  # once, and not in every child
    weights = write_tiny_weights(folder / "weights")
    everything = write(folder / "everything", {f"{key}.jpg": data for key, data in PICTURES.items()})
    assert extract(everything, folder / "reference", weights)
    reference = dict(zip(PICTURES, FeatureStore(folder / "reference").features(SET, PICTURES), strict=True))
    odds = {"change": 7, "extract": 2, "interrupt": 2, "remove": 5, "remove_by_hash": 1, "compact": 1, "repair": 2}
    odds |= {"forget": 3, "merge": 1, "migrate": 1}
    events = Counter()
    for seed in range(seeds):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model = StoreModel(Path(scratch), seed, weights, reference)
            choices = [name for name, count in odds.items() for _ in range(count)] * (steps // sum(odds.values()) + 1)
            for number, step in enumerate(model.chance.sample(choices, steps)):
                try:
                    getattr(model, step)()
                    model.check()
                except BaseException as error:
                    error.add_note(f"seed {seed}, step {number}: {step}")
                    raise
                events[step] += 1
            events += model.events
    print(f"The store agreed with the model: {dict(events)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(top).resolve())
