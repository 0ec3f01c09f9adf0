"""One task, from files to shards. A single process and every Dask worker run this same code.

Tasks run in several threads and hand full shards to several more, so reading, decoding, networks,
copying back and writing all overlap. The number of each in flight is bounded.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pipeline.decoding.screen import screened
from pipeline.execution.plan import TASK_BYTES, TASK_IMAGES
from pipeline.inputs.read import read
from pipeline.items import Item, Job, Refusal, Task, grouped, to_table
from pipeline.tags import tagging
from stores import FeatureStore, catalog, manifest, removals
from stores.errors import Pool5Error
from stores.shards import NonFinite, write_shard

if TYPE_CHECKING:
    from pipeline.networks.engine import Engine

TASKS_AT_ONCE = 8
GROUP_BYTES = 16 << 20  # looked up and claimed together
Claim = Callable[[int, list[str]], list[int]]  # (task, hashes) -> the task that computes each hash


class Claims(dict[str, int]):
    """Gives each content to the first task that meets it. A task that runs again gets the same answers."""

    def __call__(self, task: int, hashes: list[str]) -> list[int]:
        return [self.setdefault(value, task) for value in hashes]


class Worker:
    def __init__(self, job: Job, store: FeatureStore, claim: Claim) -> None:
        self.job, self._claim = job, claim
        self.on_progress: Callable[[int, float, float], None] = lambda task, files, size: None
        arrays = [name for name, recipe in store.recipes.items() if recipe["kind"] == "array"]
        self._held = {name: store.feature_set(name).index for name in arrays}
        self._removed = removals.read(job.store)
        self._error: BaseException | None = None
        self.wants_engine, self._can_go_on = threading.Event(), threading.Event()
        self.engine: Engine | None = None

    def start(self, engine: "Engine") -> None:
        """Tasks wait for this when they first meet new content, so a run with none loads no network."""
        self.engine = engine
        self._shards = ThreadPoolExecutor(engine.shards_at_once, "shard")
        self._room = threading.Semaphore(engine.shards_at_once)
        self._can_go_on.set()

    def stop(self, error: BaseException) -> None:
        """Make every task raise the first error soon."""
        self._error = self._error or error
        if self.engine is not None:
            self.engine.abort()
        self._can_go_on.set()

    def close(self) -> None:
        self.stop(Pool5Error("The run has ended."))
        if self.engine is not None:
            self._shards.shutdown()
            self.engine.close()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def run(self, task: Task, look: Callable[[Item], None] | None = None) -> pa.Table:
        """Write the task's shards, then return its rows. `look` sees each image first, and may refuse it."""
        items: dict[tuple[str, str], Item] = {}
        mine: set[str] = set()
        pending: list[Item] = []
        shards: list[Future] = []
        try:
            for group in grouped(screened(self._read(task, look)), GROUP_BYTES):
                self.check()
                items.update(((item.file.source, item.path), item) for item in group)
                pending += self._new_content(task, group, mine)
                if pending:
                    self.wants_engine.set()
                while _bytes(pending) >= TASK_BYTES or len(pending) >= (
                    self.engine.shard_rows if self.engine else TASK_IMAGES
                ):
                    shards.append(self._submit(task, pending))
            while pending:
                shards.append(self._submit(task, pending))
            for shard in shards:
                shard.result()
        except BaseException as error:
            self.stop(error)
            raise
        for key, item in items.items():
            if item.link and (target := items.get((item.file.source, item.link))):
                items[key] = replace(target, path=item.path, computed=False)
        return to_table(list(items.values()))

    def _read(self, task: Task, look: Callable[[Item], None] | None) -> Iterator[Item]:
        for item in read(task.files):
            try:
                if item.content_hash in self._removed:
                    raise Refusal(catalog.REMOVED, catalog.IGNORED)
                if look is not None and item.data:
                    look(item)
            except Refusal as refusal:
                item.refuse(refusal)
            yield item

    def _new_content(self, task: Task, group: list[Item], mine: set[str]) -> list[Item]:
        """The items that this task must compute. The others let go of their bytes."""
        images = [item for item in group if item.data]
        hashes = [str(item.content_hash) for item in images]
        held = {name: index.has(hashes).tolist() for name, index in self._held.items()}
        kinds: dict[tuple[bool, ...], tuple[tuple[str, ...], str]] = {}
        for item, pattern in zip(images, zip(*held.values(), strict=True) if held else [()] * len(images), strict=True):
            if pattern not in kinds:
                has = {name for name, yes in zip(held, pattern, strict=True) if yes}
                needs = tuple(name for name in self.job.specs if name not in has)
                kinds[pattern] = needs, ",".join(sorted({*has, *needs}))
            item.needs, item.features = kinds[pattern]
        wanted = {place: hashes[place] for place, item in enumerate(images) if item.needs}
        owners = self._claim(task.id, list(wanted.values())) if wanted else []
        for (place, value), owner in zip(wanted.items(), owners, strict=True):
            if owner == task.id and value not in mine:
                mine.add(value)
                images[place].computed = True
            else:
                images[place].owner = owner
        for item in images:
            item.data = item.data if item.computed else b""
        return [item for item in images if item.computed]

    def _engine(self) -> "Engine":
        self._can_go_on.wait()
        self.check()
        assert self.engine is not None
        return self.engine

    def _submit(self, task: Task, pending: list[Item]) -> Future:
        """Take one shard's items from the front of `pending`."""
        items = pending[: self._engine().shard_rows]
        del pending[: len(items)]
        while not self._room.acquire(timeout=0.2):
            self.check()
        return self._shards.submit(self._shard, task, items)

    def _shard(self, task: Task, items: list[Item]) -> None:
        size = _bytes(items)

        def advance(share: float) -> None:
            self.check()
            self.on_progress(task.id, share * len(items), share * size)

        try:
            features = self._engine()(items, advance)
            for item in items:
                item.data = b""
            for name, (some, arrays) in features.items():
                self._write(name, some, arrays)
        except BaseException as error:
            self.stop(error)
            self.check()  # this error may only be a result of the first
        finally:
            self._room.release()

    @cached_property
    def _vocabularies(self) -> tagging.Vocabularies:
        return tagging.vocabularies(self.job.store)

    def _write(self, name: str, items: list[Item], arrays: list[np.ndarray]) -> None:
        check_run(self.job)
        hashes = [str(item.content_hash) for item in items]
        try:
            write_shard(self.job.store / name, hashes, *arrays)
        except NonFinite as error:
            for place in np.flatnonzero(error.bad):
                items[place].refuse(Refusal(f"features not finite: {name} overflowed", retry=True))
            if not error.bad.all():
                self._write(
                    name, [items[place] for place in np.flatnonzero(~error.bad)], [a[~error.bad] for a in arrays]
                )
            return
        if name == manifest.EMBEDDING:
            tagging.write(self.job.store, self._vocabularies, hashes, arrays[0])


def _bytes(items: list[Item]) -> int:
    return sum(item.size for item in items)


def check_run(job: Job) -> None:
    """Fail unless this process sees the store, and the run is still the store's writer."""
    if not job.folder.is_dir():
        raise Pool5Error(
            f"A worker cannot see this run in {job.store}. Every worker needs the store mounted at that same path."
        )
