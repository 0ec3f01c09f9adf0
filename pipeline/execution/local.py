"""Running a plan's tasks without Dask, on one device, with a thread in this process for each task."""

import glob
import importlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

from pipeline.execution.contents import Claims
from pipeline.execution.cores import own_cores
from pipeline.execution.plan import TASK_IMAGES
from pipeline.execution.run_context import RunContext
from pipeline.execution.split import tasks_with_archives_cut
from pipeline.execution.worker import MOST_TASKS_ON_GPU, Worker, tasks_at_once
from pipeline.items import Job, Task
from stores import FeatureStore

FEWEST_TASK_IMAGES = 128  # a small job is cut finer, for the sake of the cores, but not into tiny shards
POLL_SECONDS = 0.2
POLL_SECONDS_BEFORE_LOADING = 0.01  # short, as tasks may be waiting for the networks


def gpus_at_most(job: Job) -> int:
    """An upper bound on the usable GPUs, found without the seconds that importing torch takes."""
    return 0 if job.device == "cpu" else len(glob.glob("/dev/nvidia[0-9]*"))


def run(context: RunContext, store: FeatureStore) -> None:
    job = context.job
    cores = own_cores()
    most_running = tasks_at_once(gpus_at_most(job) > 0, cores)
    even_share = job.images // most_running + 1
    images_per_task = min(TASK_IMAGES, max(FEWEST_TASK_IMAGES, even_share))
    running: dict[Future, Task] = {}
    with (
        closing(Worker(job, Claims(), cores, context.launcher, context.progress.advance)) as worker,
        closing(tasks_with_archives_cut(context.plan, images_per_task, most_running, context.launcher)) as tasks,
        ThreadPoolExecutor(MOST_TASKS_ON_GPU, "task") as threads,
    ):
        engine = worker.shared.engine
        try:
            if any(name not in store.recipes for name in job.specs):
                with context.loading():  # a new set needs torch, so import it while the fork server starts
                    importlib.import_module("pipeline.networks.engine")
            while True:
                for task in islice(tasks, max(0, most_running - len(running))):
                    running[threads.submit(worker.run, task)] = task
                if not running:
                    return
                if engine.is_wanted and not engine.loaded:
                    on_gpu = _load_engine(context, worker, cores)  # in this thread, where Ctrl-C can end a download
                    most_running = tasks_at_once(on_gpu, cores)
                _record_finished(context, running, POLL_SECONDS if engine.loaded else POLL_SECONDS_BEFORE_LOADING)
        except BaseException as error:
            worker.stop(error)
            threads.shutdown()
            finished = {task.id: future.result() for future, task in running.items() if not future.exception()}
            context.recorder.add_unfinished(worker.unfinished_rows() | finished)
            raise


def _record_finished(context: RunContext, running: dict[Future, Task], timeout: float) -> None:
    """Wait for tasks to finish, record their rows, and take them out of `running`."""
    for future in wait(running, timeout, FIRST_COMPLETED).done:
        context.task_finished(running[future], future.result())
        del running[future]
    context.progress.show()


def _load_engine(context: RunContext, worker: Worker, cores: int) -> bool:
    """Load the networks while the worker processes read. Returns whether they are on a GPU."""
    with context.loading():
        from pipeline.networks.engine import Engine

        engine = Engine(context.job, cores)
        try:
            context.register_recipes(engine.recipes, engine.computed_with)
        except BaseException:
            engine.close()
            raise
    context.announce_engine(engine.computed_with, engine.notes)
    worker.use_engine(engine)
    return engine.on_gpu
