"""Running a plan on Dask workers: the coordinator's side. Only file lists and catalog rows pass through here."""

import os
import queue
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
from distributed import Client, Future, KilledWorker, LocalCluster

from pipeline.execution import dask_worker
from pipeline.execution.coordinator import Coordinator
from pipeline.execution.cores import own_cores
from pipeline.execution.plan import TASK_IMAGES
from pipeline.execution.split import spread
from pipeline.execution.worker import tasks_at_once
from pipeline.items import Job, Task
from pipeline.tags import tagging
from stores import FeatureStore
from stores.errors import InputError, Pool5Error
from stores.upkeep.compact import drop_repeats

PATIENCE_SECONDS = 120  # with no worker at all
RESUBMISSIONS = 8  # of a task that Dask has given up on


def run(coordinator: Coordinator, workers: int | None, scheduler: str | None) -> None:
    job = coordinator.job
    with ExitStack() as stack:
        with coordinator.loading():
            client = stack.enter_context(_connect(scheduler) if scheduler else _local_cluster(workers or 1, job.device))
            stack.enter_context(_dismissing_workers(client, coordinator))
            threads = _admit_workers(coordinator, client)
        tasks = stack.enter_context(closing(_tasks(coordinator, threads)))
        _run_tasks(coordinator, client, threads, tasks)
    # A worker may have died between two writes, and a killed run's workers may have finished what they held.
    store = FeatureStore(job.store)
    for name in store.recipes:
        drop_repeats(store.feature_set(name))
    tagging.fill(store)


@contextmanager
def _connect(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client


def _devices(count: int, device: str | None) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each worker."""
    if device == "cpu":
        return [""] * count
    from pipeline.networks.device import usable_gpus

    gpus = usable_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else list(map(str, range(gpus))))[:gpus] or [""]
    return [names[number % len(names)] for number in range(count)]


@contextmanager
def _local_cluster(count: int, device: str | None) -> Iterator[Client]:
    # Workers are their own programs, not multiprocessing children, which would run the user's script again.
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pool5-", ignore_cleanup_errors=True))
        cluster = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=50,
            )
        )
        log = stack.enter_context(Path(scratch, "log").open("w+"))
        command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        devices = _devices(count, device)
        threads = tasks_at_once(on_gpu=any(devices), cores=max(1, own_cores() // count))
        command += ["--nthreads", str(threads), "--memory-limit", "0", "--death-timeout", "30"]
        command += ["--local-directory", scratch]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        processes: list[subprocess.Popen] = []
        stack.callback(_end, processes)
        for visible in devices:
            environment = {**os.environ, "CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": path}
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True))
        client = stack.enter_context(Client(cluster, set_as_default=False))
        while len(client.nthreads()) < count:
            if any(process.poll() is not None for process in processes):
                raise Pool5Error(f"A Dask worker could not start:\n{Path(log.name).read_text()[-2000:]}")
            time.sleep(0.05)
        yield client


def _end(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)  # the nanny and its worker; nothing they hold needs saving
        process.wait()


def _admit_workers(coordinator: Coordinator, client: Client) -> dict[str, int]:
    """Load the networks on every worker, and refuse one that differs. Returns each worker's threads."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (threads := client.nthreads()):
        if time.monotonic() > deadline:
            raise Pool5Error("The Dask scheduler has no workers. Start some with `dask worker ADDRESS`.")
        time.sleep(0.2)
    # As tasks: `client.run` would hold up a worker's heartbeats while it loads.
    job = coordinator.job
    loads = {
        address: client.submit(dask_worker.describe, job, workers=[address], allow_other_workers=False, pure=False)
        for address in threads
    }
    try:
        client.run_on_scheduler(dask_worker.forget_claims, str(job.store))
    except ImportError as error:
        raise InputError(f"The Dask scheduler needs pool5 installed too: {error}") from None
    answer, notes = None, dict[str, None]()
    for address, future in loads.items():
        while not future.done() and address in client.nthreads():
            time.sleep(0.05)
        try:
            if future.done():
                answer = future.result()
                coordinator.admit(answer.recipes, answer.computed_with)
                notes |= dict.fromkeys(answer.notes)
        except (Pool5Error, ImportError) as error:
            raise InputError(f"The worker at {address} is refused. {error}") from None
    if answer is None:
        raise Pool5Error("Every Dask worker died while loading the networks. Check their logs and memory.")
    few = "" if min(threads.values()) > 1 else " With one thread each, their devices wait for reading and writing."
    coordinator.progress.say(f"Dask workers: {len(threads)}.{few}")
    coordinator.announce(answer.computed_with, notes)
    return threads


@contextmanager
def _dismissing_workers(client: Client, coordinator: Coordinator) -> Iterator[None]:
    try:
        yield
    except BaseException:
        coordinator.ledger.add_unfinished(_dismiss_workers(client, coordinator.job))
        raise
    _dismiss_workers(client, coordinator.job)


def _dismiss_workers(client: Client, job: Job) -> dict[int, pa.Table]:
    """Returns the rows of the tasks that were cut short."""
    unfinished: dict[int, pa.Table] = {}
    shutil.rmtree(job.folder, ignore_errors=True)  # queued tasks now fail before they load anything
    with suppress(Exception):  # the cluster may be what failed
        if client.status == "running":
            client.run_on_scheduler(dask_worker.forget_claims, str(job.store))
            for rows in client.run(dask_worker.close, job.id, on_error="ignore").values():
                unfinished |= rows
    return unfinished


def _tasks(coordinator: Coordinator, threads: dict[str, int]) -> Generator[Task, None, None]:
    # A small job must reach every worker. A large one gets several shards a task, which spares the scheduler.
    images = coordinator.plan.images
    shards = min(4, max(1, images // (4 * TASK_IMAGES * sum(threads.values()))))
    images_each = min(shards * TASK_IMAGES, images // (4 * len(threads)) + 1)
    return spread(coordinator.plan, images_each, sum(threads.values()), coordinator.processes)


def _run_tasks(coordinator: Coordinator, client: Client, threads: dict[str, int], tasks: Iterator[Task]) -> None:
    job = coordinator.job
    running: dict[Future, Task] = {}
    finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
    deaths: Counter[int] = Counter()
    last_seen = checked = time.monotonic()

    def submit(task: Task) -> None:
        # As one opaque argument, which Dask does not search for futures.
        future = client.submit(dask_worker.Call(job, task), key=f"extract-{job.id}-{task.id}-{deaths[task.id]}")
        running[future] = task
        future.add_done_callback(finished.put)

    while True:
        for task in islice(tasks, max(0, 2 * sum(threads.values()) - len(running))):
            submit(task)
        if not running:
            return
        with suppress(queue.Empty):
            done = [finished.get(timeout=0.2)]
            done += [finished.get() for _ in range(finished.qsize())]
            results = _fetch(client, [future for future in done if future.status == "finished"])
            for future in done:
                if future in results:
                    coordinator.done(running.pop(future), results[future])
                    future.release()
                elif future.status in ("error", "cancelled"):
                    task = running.pop(future)
                    deaths[task.id] += 1
                    _excuse(future, task, deaths[task.id])
                    submit(task)
                else:  # its result went with a worker, and Dask is running it again
                    future.add_done_callback(finished.put)
        coordinator.progress.show()
        if time.monotonic() - checked > 1:
            checked = time.monotonic()
            if client.status != "running":
                raise Pool5Error("The Dask scheduler has gone. Start it again and run the same command.")
            if now := client.nthreads():
                threads, last_seen = now, checked
            elif checked - last_seen > PATIENCE_SECONDS:
                raise Pool5Error("Every Dask worker has gone. Start some and run the same command.")


def _fetch(client: Client, futures: list[Future]) -> dict[Future, pa.Table]:
    """Finished tasks' rows, or none for now if a worker has taken one with it."""

    async def gather() -> list[pa.Table]:
        return await client.gather(futures, asynchronous=True)

    with suppress(TimeoutError, KilledWorker):
        return dict(zip(futures, client.sync(gather, callback_timeout=30), strict=True))
    return {}


def _excuse(future: Future, task: Task, deaths: int) -> None:
    """Raise what a task failed with, unless it only lost its workers and may run again."""
    try:
        future.result()
    except KilledWorker:
        if deaths > RESUBMISSIONS:
            raise Pool5Error(
                f"Workers keep dying on the files from {task.files[0].path}, and no one file is the cause. "
                "Check their logs and memory, then run the same command."
            ) from None
    except CancelledError:
        raise Pool5Error("The Dask scheduler dropped the run's tasks. Run the same command again.") from None
