"""One task, from files to shards, as a worker process does it. It asks the feeding process only about whole batches."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.decoding import jpeg, pillow
from pipeline.decoding.screen import screen
from pipeline.decoding.shard import Shard
from pipeline.decoding.shared import BATCH, JPEG_BYTES, Inputs, Setup, Slot, feature_slots
from pipeline.execution.contents import HeldContents
from pipeline.execution.guard import HUGE_PIXELS, Guard, ParserGuard, give_back_free_memory
from pipeline.inputs.read import read
from pipeline.items import UNKNOWN, Item, Job, Refusal, Task, grouped, refusing, to_table
from pipeline.tags import tagging
from stores import FeatureStore, catalog, journal, manifest
from stores.errors import Pool5Error
from stores.names import full_path
from stores.shards import NonFinite, write_shard

if TYPE_CHECKING:
    from pipeline.execution.worker import Services

HEADER_BYTES = 1 << 16
LARGE_PIXELS = 16_000_000  # from here on, a picture waits until the host has memory for it


class Attempt(NamedTuple):
    """What is known of a task from the worker processes that died on it."""

    rows_done: int
    computed: set[str]
    culprits: dict[str, str]
    one_by_one: bool  # a Dask worker died on it, so each picture first goes to DALI alone


def run_task(parent: Any, job: Job, task: Task, attempt: Attempt) -> None:
    with pillow.settings():
        TaskRun(parent, job, task, attempt, Guard(parent.memory, attempt.culprits)).run()


class TaskRun:
    """Reads, screens, decodes and writes a task's images, and reports its rows in order as their fates are settled."""

    def __init__(self, parent: "Services", job: Job, task: Task, attempt: Attempt, guard: Guard) -> None:
        self._parent, self._job, self._task, self._attempt, self._guard = parent, job, task, attempt, guard
        self._parser_guard = ParserGuard(guard, parent.reserve, parent.cores())
        self._computed = attempt.computed  # the contents that this task has taken on
        self._unreported: deque[Item] = deque()
        self._shard: Shard | None = None

    def run(self) -> None:
        items = map(self._screened, islice(read(self._task.files, self._parser_guard), self._attempt.rows_done, None))
        pending: list[Item] = []
        for group in grouped(items, JPEG_BYTES // 2, BATCH):
            self._unreported += group
            pending += self._new_content(group)
            # Where most files are old or are sidecars, several groups make one batch.
            if len(pending) >= BATCH // 2 or sum(item.size for item in pending) >= JPEG_BYTES // 4:
                self._decode(pending)
        self._decode(pending)
        self._finish_shard(next_item=None)

    def _screened(self, item: Item) -> Item:
        self._guard.refuse_if_culprit(item)
        if item.data:
            # A JPEG with no colour profile is screened in Python alone, which spares it the guard's cost.
            in_python = item.data.startswith(jpeg.START) and item.data.find(b"ICC_PROFILE", 0, HEADER_BYTES) < 0
            with refusing(item) if in_python else self._guard(item):
                item.header = screen(item.data)
        return item

    def _new_content(self, group: list[Item]) -> list[Item]:
        """The items that this task must compute. The others let go of their bytes."""
        hashed = [item for item in group if item.content_hash]
        hashes = [str(item.content_hash) for item in hashed]
        wanted = tuple(self._job.specs)
        held = _held_contents(self._job.store).look_up(hashes)
        lacking = [bool(item.data and _sets(has, wanted)[0]) for item, has in zip(hashed, held, strict=True)]
        removed, owners = self._parent.claim(hashes, np.array(lacking, bool))
        for item in compress(hashed, removed):
            item.refuse(Refusal(catalog.REMOVED, catalog.IGNORED)).header = UNKNOWN
        for item, has, owner in zip(hashed, held, owners, strict=True):
            if not item.data:
                continue
            item.needs, item.features = _sets(has, wanted)
            if owner == self._task.id and item.content_hash not in self._computed:
                self._computed.add(str(item.content_hash))
                item.computed = True
            else:
                item.owner = owner
                item.drop_bytes()
        return [item for item in hashed if item.computed]

    def _decode(self, pending: list[Item]) -> None:
        """Move all of `pending` into shards, and finish those that fill up."""
        while pending:
            self._shard = self._shard or self._new_shard()
            items = pending[: self._shard.room]
            del pending[: len(items)]
            for item in items if self._attempt.one_by_one else ():
                self._try_alone(item)
            self._shard.add(items)
            if not self._shard.room:
                self._finish_shard(next_item=pending[0] if pending else None)

    def _new_shard(self) -> Shard:
        return Shard(self._parent, *_connect(self._parent), self._guard_decoder)

    @contextmanager
    def _guard_decoder(self, item: Item) -> Iterator[None]:
        pixels = item.header.width * item.header.height
        self._parser_guard.make_room(pixels)
        must_reserve = pixels > LARGE_PIXELS and not self._parser_guard.has_reserved
        if must_reserve:
            self._parent.reserve(pixels)
        with self._guard(item):
            yield
        if pixels > HUGE_PIXELS:
            give_back_free_memory()
        if must_reserve:
            self._parent.reserve(0)

    def _try_alone(self, item: Item) -> None:
        assert self._shard is not None
        with refusing(item):
            if reason := self._parent.begin_trial(str(item.content_hash)):
                raise Refusal(reason)
            self._shard.try_dali(item)
            self._parent.end_trial()

    def _finish_shard(self, next_item: Item | None) -> None:
        """Compute and write the shard, if there is one, and report the rows before `next_item`."""
        if self._shard is not None:
            self._parent.size_next_shard(len(self._shard.items), sum(item.size for item in self._shard.items))
            features = self._shard.compute()
            self._note_paths(self._shard.items)
            for name, (items, arrays) in features.items():
                self._write(name, items, arrays)
            self._shard = None
        settled = []
        while self._unreported and self._unreported[0] is not next_item:
            settled.append(self._unreported.popleft())
        self._parent.report(to_table(settled))

    def _note_paths(self, items: list[Item]) -> None:
        check_run(self._job)
        paths = [full_path(item.file.source, item.path) for item in items]
        journal.note(self._job.store, paths, [str(item.content_hash) for item in items], self._task.id)

    def _write(self, name: str, items: list[Item], arrays: list[np.ndarray]) -> None:
        check_run(self._job)
        hashes = [str(item.content_hash) for item in items]
        try:
            write_shard(self._job.store / name, hashes, *arrays)
        except NonFinite as error:
            for item in compress(items, error.bad):
                item.refuse(Refusal(f"features not finite: {name} overflowed", retry=True))
            if not error.bad.all():
                self._write(name, list(compress(items, ~error.bad)), [array[~error.bad] for array in arrays])
            return
        if name == manifest.EMBEDDING:
            tagging.write(self._job.store, _vocabularies(self._job.store), hashes, arrays[0])


@functools.cache
def _sets(has: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """The sets that a content still needs, and the catalog's list of those that it will then have."""
    return tuple(name for name in wanted if name not in has), ",".join(sorted({*has, *wanted}))


@functools.cache  # a worker process serves one run, so it keeps these from task to task
def _connect(parent: Any) -> tuple[Setup, Inputs, list[Slot]]:
    setup = parent.setup()  # waits for the networks to load
    return setup, Inputs(parent.memory, setup), feature_slots(parent.common_memory, setup)


@functools.cache
def _held_contents(store: Path) -> HeldContents:
    return HeldContents(FeatureStore(store))


@functools.cache
def _vocabularies(store: Path) -> tagging.Vocabularies:
    return tagging.vocabularies(store)


def check_run(job: Job) -> None:
    """Fail unless this process sees the store, and the run is still the store's writer."""
    if not job.folder.is_dir():
        raise Pool5Error(
            f"A worker cannot see this run in {job.store}. Every worker needs the store mounted at that same path."
        )
