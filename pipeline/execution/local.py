"""Running a plan in this process."""

import glob
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

from pipeline.decoding import pillow
from pipeline.execution.coordinator import Coordinator
from pipeline.execution.worker import TASKS_AT_ONCE, Claims, Worker
from pipeline.items import Job, Task
from stores import FeatureStore


def gpus_at_most(job: Job) -> int:
    """Without the seconds that importing torch takes."""
    return 0 if job.device == "cpu" else len(glob.glob("/dev/nvidia[0-9]*"))


def run(coordinator: Coordinator, store: FeatureStore) -> None:
    tasks, likely_gpu = coordinator.plan.tasks(), gpus_at_most(coordinator.job) > 0
    running: dict[Future, Task] = {}
    worker = Worker(coordinator.job, store, Claims())
    worker.on_progress = coordinator.progress.advance
    with pillow.settings(), closing(worker), ThreadPoolExecutor(TASKS_AT_ONCE, "task") as pool:
        try:
            while True:
                on_gpu = worker.engine.on_gpu if worker.engine else likely_gpu
                # Two tasks keep a CPU fed, and more would only hold files in memory.
                room = max(0, (TASKS_AT_ONCE if on_gpu else 2) - len(running))
                running |= {pool.submit(worker.run, task): task for task in islice(tasks, room)}
                if not running:
                    return
                if worker.engine is None and worker.wants_engine.is_set():
                    _load(coordinator, worker)  # in this thread, where Ctrl-C can interrupt a download
                for future in wait(running, 0.2 if worker.engine else 0.01, FIRST_COMPLETED).done:
                    coordinator.done(running.pop(future), future.result())
                coordinator.progress.show()
        except BaseException as error:
            worker.stop(error)
            raise


def _load(coordinator: Coordinator, worker: Worker) -> None:
    with coordinator.loading():
        from pipeline.networks.engine import Engine

        engine = Engine(coordinator.job)
        coordinator.admit(engine.recipes, engine.computed_with)
    coordinator.announce(engine.computed_with)
    worker.start(engine)
