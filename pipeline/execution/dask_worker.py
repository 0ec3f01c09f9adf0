"""The functions that `dask_client.py` runs on Dask's workers and on its scheduler.

Dask calls plain functions, so what must last from one call to the next is kept in this module's two dictionaries.
"""

import json
import os
import threading
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from distributed import Client, get_client, get_worker

from pipeline.execution.contents import Claims
from pipeline.execution.cores import allowed_cores, own_cores
from pipeline.execution.processes import ProcessLauncher
from pipeline.execution.tasks.crash_log import CrashLog
from pipeline.execution.tasks.write import check_run_is_live
from pipeline.execution.worker import Worker
from pipeline.items import Job, Task
from stores import FeatureStore, manifest
from stores.errors import Pool5Error
from stores.names import unescape

# In the scheduler's process: by store, then by job id.
_claims: dict[str, dict[str, Claims]] = defaultdict(lambda: defaultdict(Claims))
# In each Dask worker's process: by job id.
_workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def claim(store: str, job_id: str, task: int, hashes: str) -> str:
    """Runs on the scheduler. It takes and gives text, as Dask would serialise a list one element at a time."""
    claims = _claims[store][job_id]
    return json.dumps(claims(task, hashes.split()))


def forget_claims(store: str) -> None:
    """Runs on the scheduler."""
    _claims.pop(store, None)


class EngineDescription(NamedTuple):
    """What a Dask worker reports of the engine that it has loaded."""

    recipes: dict[str, manifest.Recipe]
    computed_with: dict[str, str]
    notes: list[str]


def load_engine(job: Job) -> EngineDescription:
    engine = _worker_for(job).shared.engine.wait()
    return EngineDescription(engine.recipes, engine.computed_with, engine.notes)


@dataclass
class TaskCall:
    """A task as one callable, whose fields Dask does not search for futures as it would search arguments."""

    job: Job
    task: Task

    def __call__(self) -> pa.Table:
        worker = _worker_for(self.job)
        check_run_is_live(self.job)
        log_path = self.job.folder / str(self.task.id)
        has_run_before = log_path.exists()  # so a worker has died, perhaps of one of this task's pictures
        log_path.touch()
        return worker.run(self.task, CrashLog(log_path) if has_run_before else None)


def close(job_id: str) -> dict[int, pa.Table]:
    """End the run on this Dask worker, and return the rows of the tasks that were cut short."""
    worker = _workers.pop(job_id, None)
    if worker is None:
        return {}
    worker.close()
    return worker.unfinished_rows()


def _worker_for(job: Job) -> Worker:
    """This process's Worker for the job. The first call makes it, and loads the networks."""
    with _workers_lock:
        if job.id in _workers:
            return _workers[job.id]
        check_run_is_live(job)
        _check_crawl_is_mounted(job)
        for other_id, other in list(_workers.items()):
            if other.job.store == job.store:  # a store has one writer, so that run was killed
                close(other_id)
        worker = _workers[job.id] = _start_worker(job)
        if not job.folder.is_dir():  # the run ended while the networks were loading
            close(job.id)
        return worker


def _check_crawl_is_mounted(job: Job) -> None:
    for source in job.sources:
        if "://" not in source and not os.path.isdir(unescape(source)):
            raise Pool5Error(f"A worker cannot see {source}. Every worker needs the crawl mounted at that same path.")


def _start_worker(job: Job) -> Worker:
    from pipeline.networks.engine import Engine

    client = get_client()
    store = FeatureStore(job.store)
    cores = _share_of_cores(client)

    def claim_on_scheduler(task: int, hashes: list[str]) -> list[int]:
        return json.loads(client.run_on_scheduler(claim, str(job.store), job.id, task, " ".join(hashes)))

    worker = Worker(job, claim_on_scheduler, cores, ProcessLauncher())
    with ExitStack() as on_failure:
        on_failure.callback(worker.close)
        engine = Engine(job, cores)
        worker.use_engine(engine)
        for name in engine.recipes.keys() & store.recipes.keys():  # the client never checks a worker that joins late
            manifest.check_recipe(name, store.recipes[name], engine.recipes[name])
        on_failure.pop_all()
    return worker


def _share_of_cores(client: Client) -> int:
    own_address = get_worker().address
    host = own_address.rpartition(":")[0]
    neighbours = [other for other in client.nthreads() if other.startswith(f"{host}:") and other != own_address]
    their_cores = client.run(allowed_cores, workers=neighbours, on_error="ignore") if neighbours else {}
    return own_cores(their_cores.values())
