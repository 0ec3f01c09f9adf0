"""`extract`, from start to finish."""

import errno
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pipeline import pooling
from pipeline.execution import local, space
from pipeline.execution.coordinator import Coordinator
from pipeline.execution.ledger import Ledger
from pipeline.execution.plan import TASK_IMAGES, plan
from pipeline.execution.processes import Processes
from pipeline.execution.progress import Progress
from pipeline.execution.space import Preview
from pipeline.execution.summary import Interrupted, Summary, TooManySetAside
from pipeline.execution.verdict import Verdict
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
    shard: str | tuple[int, int] | None = None,
    metadata: str | Iterable[str] | None = None,
    max_set_aside: float = 0.5,
    dry_run: bool = False,
    quiet: bool = False,
) -> Summary | Preview:
    """Bring a store up to date with a crawl. The options are those of `pool5 extract`."""
    started, root = time.monotonic(), manifest.locate(store)
    images = [images] if isinstance(images, str | os.PathLike) else list(images)
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either --workers, with 1 or more, or --scheduler.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks among GPUs.")
    part = None if shard is None else Part.parse(shard)
    fields = [name for name in split_names(metadata or (), str.lower) if name not in STANDARD]
    features = features if features is None or isinstance(features, str) else list(features)
    weights = None if weights is None else Path(weights).expanduser().absolute()
    existing = FeatureStore(root) if (root / manifest.FILE).exists() else None
    specs = choose(features, dtype, existing.recipes if existing else {}, weights)  # fail early
    if dry_run:
        return _preview(root, existing, _find(images, root, part), specs, fields)

    with ExitStack() as stack:
        stack.enter_context(_sigterm_as_ctrl_c())
        processes = stack.enter_context(closing(Processes()))  # their imports overlap the listing
        listing = _find(images, root, part)
        stack.enter_context(_writing(root))
        reader = FeatureStore(root)
        specs = choose(features, dtype, reader.recipes, weights)
        note_origins(root, specs)
        erase_removed(reader)
        tagging.fill(reader)
        pooling.fill(reader, specs)
        reader = FeatureStore(root)  # which may have more sets now
        work = plan(reader, listing, list(specs), manifest.add_metadata_names(root, fields))
        job = Job(uuid.uuid4().hex, root, specs, device, weights, tuple(listing.sources), work.images)
        job.folder.mkdir(parents=True)
        progress = stack.enter_context(closing(Progress(work, quiet)))
        space.check_space(reader, work, specs, progress.say)
        now = datetime.now(UTC)
        run = runs.begin(root, "extract", list(map(location, images)), now, part and str(part))
        summary = Summary(escape(str(root)), _shown_names(specs), run.id)
        ledger = Ledger(reader, work, summary, now)
        verdict = Verdict(root, listing, work)
        try:
            if work.files:
                progress.say(f"Files to read: {work.files:,}. Feature sets: {', '.join(summary.features)}.")
                _run(Coordinator(job, work, ledger, progress, processes), reader, workers, scheduler)
        except BaseException as error:
            with suppress(OSError):
                ledger.flush()
                runs.end(root, run, runs.UNFINISHED, summary.counts)
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted(_measured(summary, reader, started)) from None
            raise
        ledger.finish(list(listing.sources))
        if summary.stored and (unmet := [n for n in fields if n not in reader.current_catalog().metadata_fields]):
            progress.say(f"No picture in the store has the field {unmet[0]!r} that --metadata names.")
        failure = verdict.judge(summary, max_set_aside) or _nothing_stored(summary, images, max_set_aside, part)
        runs.end(root, run, runs.FAILED if failure else runs.DONE, summary.counts)
        _measured(summary, reader, started)
    if failure:
        raise failure
    return summary


def _no_images(images: list[StrPath]) -> str:
    return f"No images were found in {', '.join(map(str, images))}."


def _find(images: list[StrPath], root: Path, part: Part | None) -> Listing:
    listing = find(images, root, part)
    if not listing.sources:
        raise InputError(_no_images(images))
    return listing


def _nothing_stored(summary: Summary, images: list, max_set_aside: float, part: Part | None) -> Pool5Error | None:
    """One shard of a crawl may well have no picture."""
    if not summary.stored and summary.set_aside and max_set_aside < 1 and not part:
        return TooManySetAside(f"{_no_images(images)} All {summary.set_aside:,} candidates are set aside.", summary)
    if not summary.stored and not summary.set_aside and not part:
        return InputError(
            f"{_no_images(images)} Its {summary.ignored:,} files are sidecars, system files or removed images."
        )
    return None


def _shown_names(specs: dict[str, Spec]) -> list[str]:
    return [manifest.DEFAULT_TAGS if name == manifest.EMBEDDING else name for name in specs]


def _preview(
    root: Path, store: FeatureStore | None, listing: Listing, specs: dict[str, Spec], fields: list[str]
) -> Preview:
    fields = list(dict.fromkeys([*(manifest.metadata_names(root) if store else []), *fields]))

    def planned(_: object = None) -> Preview:
        return space.preview(root, store, plan(store, listing, list(specs), fields), specs, _shown_names(specs))

    return store.current_catalog().retrying(planned) if store else planned()


def _measured(summary: Summary, store: FeatureStore, started: float) -> Summary:
    summary.store_bytes = store_bytes(store)
    summary.seconds = round(time.monotonic() - started, 3)
    return summary


def _run(coordinator: Coordinator, store: FeatureStore, workers: int | None, scheduler: str | None) -> None:
    # For a small job, starting a cluster takes longer than a second GPU saves.
    large = coordinator.plan.images > 16 * TASK_IMAGES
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
