"""The `extract` command: list the files, plan what to read, run the tasks, and record the run."""

import errno
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pipeline import pooling
from pipeline.execution import disk_space, local
from pipeline.execution.disk_space import Preview
from pipeline.execution.ledger import RowRecorder
from pipeline.execution.plan import TASK_IMAGES, plan
from pipeline.execution.processes import ProcessLauncher
from pipeline.execution.progress import Progress
from pipeline.execution.recording.set_aside_limit import SetAsideLimit
from pipeline.execution.run_context import RunContext
from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.inputs.find import find
from pipeline.inputs.listing import Listing, Part
from pipeline.inputs.metadata import STANDARD
from pipeline.items import Job
from pipeline.specs import Spec, choose, note_origins
from pipeline.tags import tagging
from stores import FeatureStore, manifest, runs
from stores.errors import InputError, Pool5Error
from stores.files import StrPath
from stores.names import escape, split_names
from stores.references import location
from stores.upkeep.erase import erase_removed
from stores.upkeep.status import store_bytes

FEWEST_IMAGES_FOR_DASK = 16 * TASK_IMAGES  # with fewer, starting a cluster takes longer than a second GPU saves
NOTHING_IS_LOST = "Nothing is lost: the same command goes on from here."


@dataclass(frozen=True)
class _Options:
    """The arguments of `extract`, parsed."""

    images: list[StrPath]
    root: Path
    features: str | list[str] | None
    device: str | None
    weights: Path | None
    dtype: str | None
    workers: int | None
    scheduler: str | None
    part: Part | None  # `--shard`
    fields: list[str]  # `--metadata`, less the fields that every store keeps
    max_set_aside: float
    quiet: bool

    def specs_for(self, store: FeatureStore | None) -> dict[str, Spec]:
        return choose(self.features, self.dtype, store.recipes if store else {}, self.weights)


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
    shard: str | tuple[int, int] | None = None,
    metadata: str | Iterable[str] | None = None,
    max_set_aside: float = 0.5,
    dry_run: bool = False,
    quiet: bool = False,
) -> Summary | Preview:
    """Bring a store up to date with a crawl. The options are those of `pool5 extract`."""
    started = time.monotonic()
    root = manifest.locate(store)
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either --workers, with 1 or more, or --scheduler.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks among GPUs.")
    options = _Options(
        images=[images] if isinstance(images, str | os.PathLike) else list(images),
        root=root,
        features=features if features is None or isinstance(features, str) else list(features),
        device=device,
        weights=None if weights is None else Path(weights).expanduser().absolute(),
        dtype=dtype,
        workers=workers,
        scheduler=scheduler,
        part=None if shard is None else Part.parse(shard),
        fields=[name for name in split_names(metadata or (), str.lower) if name not in STANDARD],
        max_set_aside=max_set_aside,
        quiet=quiet,
    )
    existing = FeatureStore(root) if (root / manifest.FILE).exists() else None
    specs = options.specs_for(existing)  # so that a wrong --features fails before the listing
    if dry_run:
        return _preview(options, existing, specs)

    # The launcher starts first, so that its imports overlap the listing.
    with _sigterm_as_ctrl_c(), closing(ProcessLauncher()) as launcher:
        listing = _list_files(options)
        with _writing(root):
            summary, failure = _update_store(options, listing, launcher, started)
    if failure:  # raised only now, as the run has ended in good order
        raise failure
    return summary


def _list_files(options: _Options) -> Listing:
    listing = find(options.images, options.root, options.part)
    if not listing.sources:
        raise InputError(_no_images_found(options))
    return listing


def _preview(options: _Options, store: FeatureStore | None, specs: dict[str, Spec]) -> Preview:
    listing = _list_files(options)
    stored_fields = manifest.metadata_names(options.root) if store else []
    fields = list(dict.fromkeys([*stored_fields, *options.fields]))

    def preview() -> Preview:
        work = plan(store, listing, list(specs), fields)
        return disk_space.preview(options.root, store, work, specs, _names_for_users(specs))

    if store is None:
        return preview()
    return store.current_catalog().retrying(lambda _: preview())  # it holds no lock, so a writer may be at work


def _update_store(
    options: _Options, listing: Listing, launcher: ProcessLauncher, started: float
) -> tuple[Summary, Pool5Error | None]:
    """The run itself, under the store's lock. Returns its summary, and the error to raise if it counts as failed."""
    root = options.root
    store, specs = _prepare_store(options)
    work = plan(store, listing, list(specs), manifest.add_metadata_names(root, options.fields))
    job = Job(
        uuid.uuid4().hex, root, specs, options.device, options.weights, tuple(listing.sources), work.estimated_images
    )
    job.folder.mkdir(parents=True)
    with closing(Progress(work, options.quiet)) as progress:
        disk_space.check_space(store, work, specs, progress.say)

        now = datetime.now(UTC)
        run = runs.begin(root, "extract", list(map(location, options.images)), now, options.part and str(options.part))
        summary = Summary(escape(str(root)), _names_for_users(specs), run.id)
        recorder = RowRecorder(store, work, summary, now)
        limit = SetAsideLimit(root, listing, work)
        limit.save_new_files()
        try:
            if work.file_count:
                progress.say(f"Files to read: {work.file_count:,}. Feature sets: {', '.join(summary.features)}.")
                _run_tasks(options, RunContext(job, work, summary, recorder, progress, launcher), store)
        except BaseException as error:
            with suppress(OSError):
                recorder.flush()
                runs.end(root, run, runs.UNFINISHED, summary.counts)
            if isinstance(error, KeyboardInterrupt):
                _add_size_and_time(summary, store, started)
                raise Interrupted(summary) from None
            raise

        recorder.finish(list(listing.sources))
        if summary.stored:
            _warn_of_absent_field(options.fields, store, progress)
        failure = limit.check(summary, options.max_set_aside) or _error_if_nothing_stored(options, summary)
        runs.end(root, run, runs.FAILED if failure else runs.DONE, summary.counts)
        _add_size_and_time(summary, store, started)
    return summary, failure


def _prepare_store(options: _Options) -> tuple[FeatureStore, dict[str, Spec]]:
    """Do all that needs no image: finish any interrupted removal, and fill tags and means from stored features."""
    store = FeatureStore(options.root)
    specs = options.specs_for(store)  # again, as another command may have written before this one took the lock
    note_origins(options.root, specs)
    erase_removed(store)
    tagging.fill(store)
    pooling.fill(store, specs)
    return FeatureStore(options.root), specs  # opened again, as it may have more sets now


def _run_tasks(options: _Options, context: RunContext, store: FeatureStore) -> None:
    workers = options.workers
    if workers is None and not options.scheduler:
        workers = _default_dask_workers(context)
    if workers or options.scheduler:
        from pipeline.execution import dask_client

        dask_client.run(context, workers, options.scheduler)
    else:
        local.run(context, store)


def _default_dask_workers(context: RunContext) -> int | None:
    """One for each GPU, if the job is large and the machine has several. None keeps the run in this process."""
    if context.plan.estimated_images <= FEWEST_IMAGES_FOR_DASK or local.gpus_at_most(context.job) <= 1:
        return None
    with context.loading():
        from pipeline.networks.device import usable_gpus

        gpus = usable_gpus()
    return gpus if gpus > 1 else None


def _warn_of_absent_field(fields: list[str], store: FeatureStore, progress: Progress) -> None:
    absent = [name for name in fields if name not in store.current_catalog().metadata_fields]
    if absent:
        progress.say(f"No picture in the store has the field {absent[0]!r} that --metadata names.")


def _error_if_nothing_stored(options: _Options, summary: Summary) -> Pool5Error | None:
    if summary.stored or options.part:  # one shard of a crawl may well have no picture
        return None
    no_images = _no_images_found(options)
    if not summary.set_aside:
        return InputError(f"{no_images} Its {summary.ignored:,} files are sidecars, system files or removed images.")
    if options.max_set_aside < 1:
        return TooManySetAside(f"{no_images} All {summary.set_aside:,} candidates are set aside.", summary)
    return None


def _no_images_found(options: _Options) -> str:
    return f"No images were found in {', '.join(map(str, options.images))}."


def _names_for_users(specs: dict[str, Spec]) -> list[str]:
    """Users ask for `tags`, and not for the embedding that those are made from."""
    return [manifest.DEFAULT_TAGS if name == manifest.EMBEDDING else name for name in specs]


def _add_size_and_time(summary: Summary, store: FeatureStore, started: float) -> None:
    summary.store_bytes = store_bytes(store)
    summary.seconds = round(time.monotonic() - started, 3)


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
    """Create the store if need be and hold its lock. A full disk or full memory becomes a message with the remedy."""
    try:
        manifest.create(root)
        with manifest.writing(root):
            yield
    except MemoryError as error:
        raise Pool5Error(f"Out of memory ({str(error) or 'on the host'}). {NOTHING_IS_LOST}") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Pool5Error(f"The disk under {root} is full. Free some space. {NOTHING_IS_LOST}") from error
        raise
