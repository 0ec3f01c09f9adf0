"""Running a plan on Dask workers: the side of the workers and the scheduler."""

import json
import os
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from distributed import get_client, get_worker

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen
from pipeline.execution.worker import Claims, Worker, check_run
from pipeline.items import Item, Job, Refusal, Task
from stores import FeatureStore, manifest
from stores.errors import Pool5Error
from stores.names import unescape

_loading, _probing = threading.Lock(), threading.Lock()
_workers: dict[str, tuple[Job, Worker, ExitStack]] = {}  # in a worker's process, by run
_claims: dict[str, dict[str, Claims]] = defaultdict(lambda: defaultdict(Claims))  # in the scheduler's, by store and run


def claim(store: str, run: str, task: int, hashes: str) -> str:
    """Text in and out, as Dask would serialise a list one element at a time."""
    return json.dumps(_claims[store][run](task, hashes.split()))


def forget_claims(store: str) -> None:
    _claims.pop(store, None)


def _worker(job: Job) -> Worker:
    """This process's worker for the job. The networks load once, at the first call."""
    with _loading:
        if job.id in _workers:
            return _workers[job.id][1]
        check_run(job)
        for source in job.sources:
            if "://" not in source and not os.path.isdir(unescape(source)):
                raise Pool5Error(
                    f"A worker cannot see {source}. Every worker needs the crawl mounted at that same path."
                )
        for other, _, _ in list(_workers.values()):
            if other.store == job.store:  # its coordinator was killed
                close(other.id)
        from pipeline.networks.engine import Engine

        client, store, host = get_client(), FeatureStore(job.store), get_worker().address.rpartition(":")[0]
        engine = Engine(job, neighbours=max(1, sum(other.startswith(f"{host}:") for other in client.nthreads())))
        for name in engine.recipes.keys() & store.recipes.keys():  # a worker may join at any time
            manifest.check_recipe(name, store.recipes[name], engine.recipes[name])

        def claim_here(task: int, hashes: list[str]) -> list[int]:
            return json.loads(client.run_on_scheduler(claim, str(job.store), job.id, task, " ".join(hashes)))

        stack = ExitStack()
        stack.enter_context(pillow.settings())
        worker = stack.enter_context(closing(Worker(job, store, claim_here)))
        worker.start(engine)
        _workers[job.id] = job, worker, stack
        return worker


def describe(job: Job) -> tuple[dict[str, manifest.Recipe], dict[str, str]]:
    engine = _worker(job).engine
    assert engine is not None
    return engine.recipes, engine.computed_with


def close(run: str) -> None:
    if entry := _workers.pop(run, None):
        entry[2].close()


@dataclass
class Call:
    """A task, as Dask runs it."""

    job: Job
    task: Task

    def __call__(self) -> pa.Table:
        worker = _worker(self.job)
        check_run(self.job)
        diary = self.job.folder / str(self.task.id)
        again = diary.exists()
        diary.touch()
        return worker.run(self.task, _Probe(worker, diary) if again else None)


class _Probe:
    """Finds a file that kills workers. It decodes a task's images one at a time, noting each before and after."""

    def __init__(self, worker: Worker, diary: Path) -> None:
        self._worker, self._diary = worker, diary
        self._notes = Counter(diary.read_text().split())

    def __call__(self, item: Item) -> None:
        key = item.content_hash
        if self._notes[f"+{key}"] - self._notes[f"-{key}"] >= 2:  # once may be another task's doing, or a pre-emption
            raise Refusal("crashed the worker: twice, while it was being decoded")
        if self._notes[f"-{key}"]:
            return
        with _probing, self._diary.open("ab", buffering=0) as diary:
            diary.write(f"+{key}\n".encode())
            with suppress(Refusal):
                assert self._worker.engine is not None
                self._worker.engine.decoder(
                    [Item(item.file, item.path, item.size, item.data, header=screen(item.data))]
                )
            diary.write(f"-{key}\n".encode())
