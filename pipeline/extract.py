"""`extract`, from start to finish."""

import errno
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from pipeline.execution import local
from pipeline.execution.coordinator import Coordinator
from pipeline.execution.ledger import Ledger
from pipeline.execution.plan import TASK_IMAGES, check_space, plan
from pipeline.execution.processes import Processes
from pipeline.execution.progress import Progress
from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.execution.verdict import Verdict
from pipeline.inputs.find import find
from pipeline.items import Job
from pipeline.specs import choose
from pipeline.tags import tagging
from stores import FeatureStore, manifest
from stores.errors import InputError, Pool5Error
from stores.files import StrPath, folder_bytes
from stores.names import escape
from stores.upkeep.remove import erase_removed

_GO_ON = "Nothing is lost: the same command goes on from here."


def extract(
    images: StrPath | Iterable[StrPath],
    store: StrPath = "store",
    features: str | Iterable[str] | None = None,
    *,
    device: str | None = None,
    weights: StrPath | None = None,
    dtype: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    max_set_aside: float = 0.5,
    quiet: bool = False,
) -> Summary:
    """Bring a store up to date with a crawl. The options are those of `pool5 extract`."""
    started, root = time.monotonic(), manifest.locate(store)
    images = [images] if isinstance(images, str | os.PathLike) else list(images)
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either --workers, with 1 or more, or --scheduler.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks among GPUs.")
    features = features if features is None or isinstance(features, str) else list(features)
    choose(features, dtype, manifest.recipes(root) if (root / manifest.FILE).exists() else {})  # fail early
    no_images = f"No images were found in {', '.join(map(str, images))}."

    with ExitStack() as stack:
        stack.enter_context(_sigterm_as_ctrl_c())
        processes = stack.enter_context(closing(Processes()))  # their imports overlap the listing
        if not (listings := find(images, root)):
            raise InputError(no_images)
        stack.enter_context(_writing(root))
        reader = FeatureStore(root)
        specs = choose(features, dtype, reader.recipes)
        erase_removed(reader)
        tagging.fill(reader)
        work = plan(reader, listings, list(specs))
        weights = None if weights is None else Path(weights).expanduser().absolute()
        job = Job(uuid.uuid4().hex, root, specs, device, weights, tuple(listings), work.total("images"))
        job.folder.mkdir(parents=True)
        summary = Summary(
            escape(str(root)), [manifest.DEFAULT_TAGS if name == manifest.EMBEDDING else name for name in specs]
        )
        ledger = Ledger(root, work, summary)
        with closing(Progress(work, quiet)) as progress:
            check_space(reader, work, specs, progress.say)
            verdict = Verdict(root, job.id, listings, work)
            del listings
            try:
                if work.files:
                    progress.say(f"Files to read: {work.files:,}. Feature sets: {', '.join(summary.features)}.")
                    _run(Coordinator(job, work, ledger, progress, processes), reader, workers, scheduler)
            except BaseException as error:
                with suppress(OSError):
                    ledger.flush()
                if isinstance(error, KeyboardInterrupt):
                    raise Interrupted(_measured(summary, root, started)) from None
                raise
        ledger.finish()
        failure = verdict.judge(_measured(summary, root, started), max_set_aside)

    if failure:
        raise failure
    if not summary.stored and summary.set_aside and max_set_aside < 1:
        raise TooManySetAside(f"{no_images} All {summary.set_aside:,} candidates are set aside.", summary)
    if not summary.stored and not summary.set_aside:
        raise InputError(f"{no_images} Its {summary.ignored:,} files are sidecars, system files or removed images.")
    return summary


def _measured(summary: Summary, root: Path, started: float) -> Summary:
    summary.store_bytes = folder_bytes(root)
    summary.seconds = round(time.monotonic() - started, 3)
    return summary


def _run(coordinator: Coordinator, store: FeatureStore, workers: int | None, scheduler: str | None) -> None:
    # For a small job, starting a cluster takes longer than a second GPU saves.
    large = coordinator.plan.total("images") > 16 * TASK_IMAGES
    if workers is None and not scheduler and large and local.gpus_at_most(coordinator.job) > 1:
        with coordinator.loading():
            from pipeline.networks.device import usable_gpus

            workers = count if (count := usable_gpus()) > 1 else None
    if workers or scheduler:
        from pipeline.execution import dask_client

        dask_client.run(coordinator, workers, scheduler)
    else:
        local.run(coordinator, store)


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Schedulers stop a job by SIGTERM. A program that has its own handler for it keeps that."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _writing(root: Path) -> Iterator[None]:
    """Hold the store, made if need be, and put the machine's faults into words."""
    try:
        manifest.create(root)
        with manifest.writing(root):
            yield
    except MemoryError as error:
        raise Pool5Error(f"Out of memory ({error or 'on the host'}). {_GO_ON}") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Pool5Error(f"The disk under {root} is full. Free some space. {_GO_ON}") from error
        raise
