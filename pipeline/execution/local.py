"""Running a plan in this process."""

import glob
import importlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

from pipeline.execution.contents import Claims
from pipeline.execution.coordinator import Coordinator
from pipeline.execution.cores import own_cores
from pipeline.execution.plan import TASK_IMAGES
from pipeline.execution.split import spread
from pipeline.execution.worker import MOST_TASKS, Worker, tasks_at_once
from pipeline.items import Job, Task
from stores import FeatureStore

FEWEST_TASK_IMAGES = 128  # a small job is cut finer, for the sake of the cores, but not into tiny shards


def gpus_at_most(job: Job) -> int:
    """Without the seconds that importing torch takes."""
    return 0 if job.device == "cpu" else len(glob.glob("/dev/nvidia[0-9]*"))


def run(coordinator: Coordinator, store: FeatureStore) -> None:
    job, cores = coordinator.job, own_cores()
    slots = tasks_at_once(gpus_at_most(job) > 0, cores)
    images_each = min(TASK_IMAGES, max(FEWEST_TASK_IMAGES, job.images // slots + 1))
    running: dict[Future, Task] = {}
    with (
        closing(Worker(job, Claims(), cores, coordinator.processes)) as worker,
        closing(spread(coordinator.plan, images_each, slots, coordinator.processes)) as tasks,
    ):
        worker.on_progress = coordinator.progress.advance
        pool = ThreadPoolExecutor(MOST_TASKS, "task")
        try:
            if not job.specs.keys() <= store.recipes.keys():  # import torch while the worker processes start
                with coordinator.loading():
                    importlib.import_module("pipeline.networks.engine")
            while True:
                for task in islice(tasks, max(0, slots - len(running))):
                    running[pool.submit(worker.run, task)] = task
                if not running:
                    return
                if worker.engine is None and worker.wants_engine.is_set():
                    on_gpu = _load(coordinator, worker, cores)  # in this thread, where Ctrl-C can interrupt a download
                    slots = tasks_at_once(on_gpu, cores)
                for future in wait(running, 0.2 if worker.engine else 0.01, FIRST_COMPLETED).done:
                    coordinator.done(running[future], future.result())
                    del running[future]
                coordinator.progress.show()
        except BaseException as error:
            worker.stop(error)
            pool.shutdown()
            finished = {task.id: future.result() for future, task in running.items() if not future.exception()}
            coordinator.ledger.add_unfinished(worker.unfinished_rows() | finished)
            raise
        finally:
            pool.shutdown()


def _load(coordinator: Coordinator, worker: Worker, cores: int) -> bool:
    """Load the networks while the worker processes read. Returns whether they are on a GPU."""
    with coordinator.loading():
        from pipeline.networks.engine import Engine

        engine = Engine(coordinator.job, cores)
        try:
            coordinator.admit(engine.recipes, engine.computed_with)
        except BaseException:
            engine.close()
            raise
    coordinator.announce(engine.computed_with, engine.notes)
    worker.start(engine)
    return engine.on_gpu
