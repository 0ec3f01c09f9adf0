"""Running a plan on Dask workers: the side of the workers and the scheduler."""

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
from pipeline.execution.crash_log import CrashLog
from pipeline.execution.processes import Processes
from pipeline.execution.task import check_run
from pipeline.execution.worker import Worker
from pipeline.items import Job, Task
from stores import FeatureStore, manifest
from stores.errors import Pool5Error
from stores.names import unescape

_loading = threading.Lock()
_workers: dict[str, Worker] = {}  # in a worker's process, by run
_claims: dict[str, dict[str, Claims]] = defaultdict(lambda: defaultdict(Claims))  # in the scheduler's, by store and run


class Description(NamedTuple):
    """What a worker says of its engine."""

    recipes: dict[str, manifest.Recipe]
    computed_with: dict[str, str]
    notes: list[str]


def claim(store: str, run: str, task: int, hashes: str) -> str:
    """Text in and out, as Dask would serialise a list one element at a time."""
    return json.dumps(_claims[store][run](task, hashes.split()))


def forget_claims(store: str) -> None:
    _claims.pop(store, None)


def _worker(job: Job) -> Worker:
    """This process's worker for the job. The networks load once, at the first call."""
    with _loading:
        if job.id in _workers:
            return _workers[job.id]
        check_run(job)
        for source in job.sources:
            if "://" not in source and not os.path.isdir(unescape(source)):
                raise Pool5Error(
                    f"A worker cannot see {source}. Every worker needs the crawl mounted at that same path."
                )
        for run, other in list(_workers.items()):
            if other.job.store == job.store:  # its coordinator was killed
                close(run)
        from pipeline.networks.engine import Engine

        client, store = get_client(), FeatureStore(job.store)
        cores = _cores(client)

        def claim_here(task: int, hashes: list[str]) -> list[int]:
            return json.loads(client.run_on_scheduler(claim, str(job.store), job.id, task, " ".join(hashes)))

        worker = Worker(job, claim_here, cores, Processes())
        with ExitStack() as on_failure:
            on_failure.callback(worker.close)
            worker.start(engine := Engine(job, cores))
            for name in engine.recipes.keys() & store.recipes.keys():  # a worker may join at any time
                manifest.check_recipe(name, store.recipes[name], engine.recipes[name])
            on_failure.pop_all()
        _workers[job.id] = worker
        if not job.folder.is_dir():  # the run ended while the networks were loading
            close(job.id)
        return worker


def _cores(client: Client) -> int:
    address = get_worker().address
    host = address.rpartition(":")[0]
    others = [other for other in client.nthreads() if other.startswith(f"{host}:") and other != address]
    answers = client.run(allowed_cores, workers=others, on_error="ignore") if others else {}
    return own_cores(answers.values())


def describe(job: Job) -> Description:
    engine = _worker(job).loaded_engine()
    return Description(engine.recipes, engine.computed_with, engine.notes)


def close(run: str) -> dict[int, pa.Table]:
    """End the run here, and give the rows of the tasks that were cut short."""
    if (worker := _workers.pop(run, None)) is None:
        return {}
    worker.close()
    return worker.unfinished_rows()


@dataclass
class Call:
    """A task, as Dask runs it."""

    job: Job
    task: Task

    def __call__(self) -> pa.Table:
        worker = _worker(self.job)
        check_run(self.job)
        log = self.job.folder / str(self.task.id)
        has_run_before = log.exists()
        log.touch()
        return worker.run(self.task, CrashLog(log) if has_run_before else None)
