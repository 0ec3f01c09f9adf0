"""The worker process's side of a task, from files to shards. It asks the feeding process only about whole batches."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.decoding import jpeg, pillow
from pipeline.decoding.screen import screen
from pipeline.decoding.shard import Shard
from pipeline.decoding.shared import BATCH, JPEG_BYTES, Inputs, Setup, Slot, feature_slots
from pipeline.execution.contents import StoredContents
from pipeline.execution.guard import HUGE_PIXELS, Guard, ParserGuard, release_free_memory
from pipeline.execution.tasks.deduplicate import Deduplicator
from pipeline.execution.tasks.write import note_paths, write_features
from pipeline.inputs.read import read
from pipeline.items import Item, Job, Refusal, Task, grouped, refusing, to_table
from stores import FeatureStore

if TYPE_CHECKING:
    from pipeline.execution.tasks.services import Services

HEADER_BYTES = 1 << 16  # of a JPEG, in which to look for a colour profile
LARGE_PIXELS = 16_000_000  # from here on, a picture waits until the host has memory for it


class Attempt(NamedTuple):
    """Where a worker process picks a task up, after any others have died on it."""

    rows_done: int
    computed: set[str]  # the content hashes that those rows computed
    fatal_files: dict[str, str]  # `FatalFiles.reasons`
    with_trials: bool  # a Dask worker died on this task, so each picture first goes to DALI alone


def run_task(parent: Any, job: Job, task: Task, attempt: Attempt) -> None:
    """`parent` is a ParentProxy for the task's Services."""
    with pillow.settings():
        TaskRun(parent, job, task, attempt, Guard(parent.memory, attempt.fatal_files)).run()


class TaskRun:
    """Reads, screens, decodes and writes a task's images, and reports their rows in the order of reading."""

    def __init__(self, parent: "Services", job: Job, task: Task, attempt: Attempt, guard: Guard) -> None:
        self._parent = parent
        self._job = job
        self._task = task
        self._attempt = attempt
        self._guard = guard
        self._parser_guard = ParserGuard(guard, parent.reserve, parent.cores())
        self._unreported: deque[Item] = deque()
        self._shard: Shard | None = None  # the one that is being filled

    def run(self) -> None:
        stored = _stored_contents(self._job.store)
        deduplicator = Deduplicator(self._parent, self._task.id, tuple(self._job.specs), stored, self._attempt.computed)
        all_items = read(self._task.files, self._parser_guard)
        remaining_items = islice(all_items, self._attempt.rows_done, None)

        to_decode: list[Item] = []
        for group in grouped(map(self._screen, remaining_items), JPEG_BYTES // 2, BATCH):
            self._unreported += group
            to_decode += deduplicator.pick(group)
            # Where most files are old or are sidecars, several groups make one batch.
            if len(to_decode) >= BATCH // 2 or sum(item.size for item in to_decode) >= JPEG_BYTES // 4:
                self._decode(to_decode)
                to_decode = []
        self._decode(to_decode)
        self._finish_shard(next_item=None)

    def _screen(self, item: Item) -> Item:
        self._guard.refuse_if_fatal(item)
        if item.data:
            # A JPEG with no colour profile is screened in Python alone, which spares it the guard's cost.
            in_python = item.data.startswith(jpeg.START) and item.data.find(b"ICC_PROFILE", 0, HEADER_BYTES) < 0
            with refusing(item) if in_python else self._guard(item):
                item.header = screen(item.data)
        return item

    def _decode(self, items: list[Item]) -> None:
        """Decode the items into shards, and finish each shard that fills up."""
        while items:
            if self._shard is None:
                self._shard = Shard(self._parent, *_shared_buffers(self._parent), self._decoder_limits)
            fitting = items[: self._shard.room]
            items = items[len(fitting) :]
            if self._attempt.with_trials:
                for item in fitting:
                    self._try_alone(self._shard, item)
            self._shard.add(fitting)
            if not self._shard.room:
                self._finish_shard(next_item=items[0] if items else None)

    @contextmanager
    def _decoder_limits(self, item: Item) -> Iterator[None]:
        """Guard a decoder's work on this item, after waiting for memory if the picture is large."""
        pixels = item.header.width * item.header.height
        self._parser_guard.make_room(pixels)
        must_reserve = pixels > LARGE_PIXELS and not self._parser_guard.has_reserved
        if must_reserve:
            self._parent.reserve(pixels)
        with self._guard(item):
            yield
        if pixels > HUGE_PIXELS:
            release_free_memory()
        if must_reserve:
            self._parent.reserve(0)

    def _try_alone(self, shard: Shard, item: Item) -> None:
        with refusing(item):
            if reason := self._parent.begin_trial(str(item.content_hash)):
                raise Refusal(reason)
            shard.try_dali(item)
            self._parent.end_trial()

    def _finish_shard(self, next_item: Item | None) -> None:
        """Compute and write the shard, if there is one, and report the rows before `next_item`."""
        if self._shard is not None:
            self._compute_and_write(self._shard)
            self._shard = None
        finished = []
        while self._unreported and self._unreported[0] is not next_item:
            finished.append(self._unreported.popleft())
        self._parent.report(to_table(finished))

    def _compute_and_write(self, shard: Shard) -> None:
        self._parent.announce_shard(len(shard.items), sum(item.size for item in shard.items))
        features = shard.compute()
        note_paths(self._job, self._task.id, shard.items)
        for set_name, (items, arrays) in features.items():
            write_features(self._job, set_name, items, arrays)


# A worker process serves one run, so it makes each of these once and keeps it from task to task.
@functools.cache
def _shared_buffers(parent: Any) -> tuple[Setup, Inputs, list[Slot]]:
    setup = parent.setup()  # waits for the networks to load
    return setup, Inputs(parent.memory, setup), feature_slots(parent.common_memory, setup)


@functools.cache
def _stored_contents(store: Path) -> StoredContents:
    return StoredContents(FeatureStore(store))
