"""Running a plan's tasks on Dask, as the `extract` process sees it. It sends file lists, and gets catalog rows back."""

import queue
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
from distributed import Client, Future, KilledWorker

from pipeline.execution import dask_cluster, dask_worker
from pipeline.execution.plan import TASK_IMAGES
from pipeline.execution.run_context import RunContext
from pipeline.execution.split import tasks_with_archives_cut
from pipeline.items import Job, Task
from pipeline.tags import tagging
from stores import FeatureStore
from stores.errors import InputError, Pool5Error
from stores.upkeep.compact import drop_repeats

NO_WORKER_SECONDS = 120  # after which a run with no worker at all fails
FETCH_SECONDS = 30
POLL_SECONDS = 0.2
CLUSTER_CHECK_SECONDS = 1
RESUBMISSIONS = 8  # of a task that Dask has given up on
TASKS_IN_FLIGHT_PER_THREAD = 2
MOST_SHARDS_PER_TASK = 4
FEWEST_TASKS_EACH = 4  # that a worker should get, and in a large job each of its threads

Threads = dict[str, int]  # by worker address


def run(context: RunContext, workers: int | None, scheduler: str | None) -> None:
    """Use the cluster at `scheduler`, or else start one with this many workers."""
    with ExitStack() as stack:
        with context.loading():
            if scheduler:
                client = stack.enter_context(dask_cluster.connect(scheduler))
            else:
                client = stack.enter_context(dask_cluster.start_local_cluster(workers or 1, context.job.device))
            stack.enter_context(_closing_workers(context, client))
            threads = _wait_for_workers(client)
            _load_engines(context, client, threads)
        images_per_task = _images_per_task(context.plan.estimated_images, threads)
        tasks = tasks_with_archives_cut(context.plan, images_per_task, sum(threads.values()), context.launcher)
        stack.enter_context(closing(tasks))
        TaskSubmitter(context, client, threads).run(tasks)
    _mend_after_dead_workers(context.job.store)


def _wait_for_workers(client: Client) -> Threads:
    deadline = time.monotonic() + NO_WORKER_SECONDS
    while not (threads := client.nthreads()):
        if time.monotonic() > deadline:
            raise Pool5Error("The Dask scheduler has no workers. Start some with `dask worker ADDRESS`.")
        time.sleep(POLL_SECONDS)
    return threads


def _load_engines(context: RunContext, client: Client, threads: Threads) -> None:
    """Load the networks on every worker. Fails if a worker's recipes differ from the store's."""
    job = context.job
    # As tasks, because `client.run` would hold up a worker's heartbeats while it loads.
    loads = {
        address: client.submit(dask_worker.load_engine, job, workers=[address], allow_other_workers=False, pure=False)
        for address in threads
    }
    try:
        client.run_on_scheduler(dask_worker.forget_claims, str(job.store))
    except ImportError as error:
        raise InputError(f"The Dask scheduler needs pool5 installed too: {error}") from None

    engines = []
    for address, future in loads.items():
        while not future.done() and address in client.nthreads():
            time.sleep(0.05)
        if not future.done():  # the worker has died
            continue
        try:
            engine = future.result()
            context.register_recipes(engine.recipes, engine.computed_with)
        except (Pool5Error, ImportError) as error:
            raise InputError(f"The worker at {address} is refused. {error}") from None
        engines.append(engine)
    if not engines:
        raise Pool5Error("Every Dask worker died while loading the networks. Check their logs and memory.")

    warning = "" if min(threads.values()) > 1 else " With one thread each, their devices wait for reading and writing."
    context.progress.say(f"Dask workers: {len(threads)}.{warning}")
    distinct_notes = dict.fromkeys(note for engine in engines for note in engine.notes)
    context.announce_engine(engines[-1].computed_with, distinct_notes)


def _images_per_task(images: int, threads: Threads) -> int:
    """A small job must reach every worker. A large one gets several shards in a task, which spares the scheduler."""
    shards_per_task = images // (FEWEST_TASKS_EACH * TASK_IMAGES * sum(threads.values()))
    shards_per_task = min(MOST_SHARDS_PER_TASK, max(1, shards_per_task))
    to_reach_every_worker = images // (FEWEST_TASKS_EACH * len(threads)) + 1
    return min(shards_per_task * TASK_IMAGES, to_reach_every_worker)


class TaskSubmitter:
    """Keeps the cluster supplied with tasks, records their rows, and submits again those that lose their workers."""

    def __init__(self, context: RunContext, client: Client, threads: Threads) -> None:
        self._context = context
        self._client = client
        self._thread_count = sum(threads.values())  # it changes as workers join and leave
        self._running: dict[Future, Task] = {}
        self._done: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._failures = Counter[int]()  # by task, how often Dask has given up on it
        self._last_check = time.monotonic()
        self._last_saw_workers = self._last_check

    def run(self, tasks: Iterator[Task]) -> None:
        while True:
            room = TASKS_IN_FLIGHT_PER_THREAD * self._thread_count - len(self._running)
            for task in islice(tasks, max(0, room)):
                self._submit(task)
            if not self._running:
                return
            self._handle(self._wait_for_done())
            self._context.progress.show()
            if time.monotonic() - self._last_check > CLUSTER_CHECK_SECONDS:
                self._check_cluster()

    def _submit(self, task: Task) -> None:
        job = self._context.job
        key = f"extract-{job.id}-{task.id}-{self._failures[task.id]}"
        future = self._client.submit(dask_worker.TaskCall(job, task), key=key)
        self._running[future] = task
        future.add_done_callback(self._done.put)

    def _wait_for_done(self) -> list[Future]:
        try:
            first = self._done.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return []
        others = [self._done.get() for _ in range(self._done.qsize())]
        return [first, *others]

    def _handle(self, futures: list[Future]) -> None:
        results = self._fetch([future for future in futures if future.status == "finished"])
        for future in futures:
            if future in results:
                self._context.task_finished(self._running.pop(future), results[future])
                future.release()
            elif future.status in ("error", "cancelled"):
                self._resubmit_or_raise(future, self._running.pop(future))
            else:  # its result went with a worker, and Dask is running it again
                future.add_done_callback(self._done.put)

    def _fetch(self, futures: list[Future]) -> dict[Future, pa.Table]:
        """Finished tasks' rows, or none for now if a worker has died with one of them."""
        if not futures:
            return {}

        async def gather() -> list[pa.Table]:
            return await self._client.gather(futures, asynchronous=True)

        with suppress(TimeoutError, KilledWorker):
            results = self._client.sync(gather, callback_timeout=FETCH_SECONDS)
            return dict(zip(futures, results, strict=True))
        return {}

    def _resubmit_or_raise(self, future: Future, task: Task) -> None:
        """Raise the error that a task failed with, unless it only lost its workers."""
        self._failures[task.id] += 1
        try:
            future.result()
        except KilledWorker:
            if self._failures[task.id] > RESUBMISSIONS:
                raise Pool5Error(
                    f"Workers keep dying on the files from {task.files[0].path}, and no one file is the cause. "
                    "Check their logs and memory, then run the same command."
                ) from None
        except CancelledError:
            raise Pool5Error("The Dask scheduler dropped the run's tasks. Run the same command again.") from None
        self._submit(task)

    def _check_cluster(self) -> None:
        self._last_check = time.monotonic()
        if self._client.status != "running":
            raise Pool5Error("The Dask scheduler has gone. Start it again and run the same command.")
        if threads := self._client.nthreads():
            self._thread_count = sum(threads.values())
            self._last_saw_workers = self._last_check
        elif self._last_check - self._last_saw_workers > NO_WORKER_SECONDS:
            raise Pool5Error("Every Dask worker has gone. Start some and run the same command.")


@contextmanager
def _closing_workers(context: RunContext, client: Client) -> Iterator[None]:
    try:
        yield
    except BaseException:
        context.recorder.add_unfinished(_close_workers(client, context.job))
        raise
    _close_workers(client, context.job)


def _close_workers(client: Client, job: Job) -> dict[int, pa.Table]:
    """End this run on every worker, and return the rows of the tasks that were cut short."""
    unfinished: dict[int, pa.Table] = {}
    shutil.rmtree(job.folder, ignore_errors=True)  # queued tasks now fail before they load anything
    with suppress(Exception):  # the cluster may be what failed
        if client.status == "running":
            client.run_on_scheduler(dask_worker.forget_claims, str(job.store))
            for rows_by_task in client.run(dask_worker.close, job.id, on_error="ignore").values():
                unfinished |= rows_by_task
    return unfinished


def _mend_after_dead_workers(root: Path) -> None:
    """A task that ran twice may have written its shards twice, and a worker may have died before writing its tags."""
    store = FeatureStore(root)
    for name in store.recipes:
        drop_repeats(store.feature_set(name))
    tagging.fill(store)
