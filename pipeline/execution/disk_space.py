"""Estimating the disk space that a run needs: for `--dry-run`, and for stopping before a run that cannot fit."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline import pooling
from pipeline.execution.contents import Claims
from pipeline.execution.plan import Plan
from pipeline.inputs.read import read
from pipeline.items import Task
from pipeline.specs import Spec
from stores import FeatureStore, manifest, removals
from stores.batches import batched
from stores.errors import Pool5Error
from stores.files import human_bytes

SAMPLE_BYTES = 1 << 30  # `--dry-run` reads about this much, and this many files, and scales the counts up
SAMPLE_FILES = 100_000
SAMPLE_TASK_IMAGES = 128
BATCH_FILES = 4096  # that are looked up in the store at once
ROW_EXTRA_BYTES = 64  # a key, a checksum and an index entry, in each feature set
TAG_BYTES = 150
CATALOG_ROW_BYTES = 300  # with its spare copy and its index entries


@dataclass(frozen=True)
class Preview:
    """What `extract --dry-run` returns. It reads and hashes files, and decodes none."""

    store: str
    features: list[str]
    seen: int
    unchanged: int
    new: int  # new or changed files that look like pictures
    to_compute: int  # distinct images that the store lacks features of
    bytes_needed: int
    bytes_free: int
    exact: bool  # or else the files to read were sampled

    def __str__(self) -> str:
        about = "" if self.exact else "about "
        too_little = "" if self.bytes_needed <= self.bytes_free else ", which is too little"
        lines = [
            f"The run would see {about}{self.seen:,} files: {self.unchanged:,} unchanged, and {about}{self.new:,} new "
            "or changed pictures.",
            f"It would compute {about}{self.to_compute:,} images ({', '.join(self.features)}), which need "
            f"{about}{human_bytes(self.bytes_needed)}. The disk under {self.store} has {human_bytes(self.bytes_free)} "
            f"free{too_little}.",
            "Nothing was changed.",
        ]
        return "\n".join(lines)


def preview(root: Path, store: FeatureStore | None, plan: Plan, specs: dict[str, Spec], names: list[str]) -> Preview:
    """`names` are the feature sets as the user knows them."""
    step = max(1, round(plan.total_bytes / SAMPLE_BYTES), round(plan.file_count / SAMPLE_FILES))
    sample = list(islice(plan.tasks(SAMPLE_TASK_IMAGES), 0, None, step))
    counts = sum(_count_additions(store, sample, specs), Counter())
    is_exact = sum(task.count for task in sample) == plan.file_count
    sample_bytes = sum(task.size for task in sample)
    scale = 1 if is_exact else plan.total_bytes / max(1, sample_bytes)

    pooled_bytes = 0  # of the means that the run would fill from stored maps
    if store:
        for name, spec in specs.items():
            pooled_bytes += pooling.count_rows_to_fill(store, name) * (spec.row_bytes + ROW_EXTRA_BYTES)
    existing_folder = next(folder for folder in (root, *root.parents) if folder.exists())
    return Preview(
        store=str(root),
        features=names,
        seen=plan.unchanged.total() + round(scale * counts["seen"]),
        unchanged=plan.unchanged.total(),
        new=round(scale * counts["new"]),
        to_compute=round(scale * counts["to_compute"]),
        bytes_needed=round(scale * counts["bytes"]) + pooled_bytes,
        bytes_free=shutil.disk_usage(existing_folder).free,
        exact=is_exact,
    )


def check_space(store: FeatureStore, plan: Plan, specs: dict[str, Spec], say: Callable[[str], None]) -> None:
    """Stop now if the disk cannot hold the result."""
    free = shutil.disk_usage(store.root).free
    estimate = sum(plan.estimated_rows[name] * spec.row_bytes for name, spec in specs.items())
    if estimate <= free:
        return
    say("The disk may be too small. Hashing the files to find out, as copies and moved files take no space.")
    needed = 0
    for counts in _count_additions(store, plan.tasks(), specs):
        needed += counts["bytes"]
        if needed > free:
            raise Pool5Error(
                f"The features need up to {human_bytes(max(estimate, needed))}, and the disk under {store.root} has "
                f"{human_bytes(free)} free. Free some space, use another --store, or ask for fewer --features."
            )


def _count_additions(
    store: FeatureStore | None, tasks: Iterable[Task], specs: dict[str, Spec]
) -> Iterator[Counter[str]]:
    """Read and hash the tasks' files, and give each batch's `seen`, `new`, `to_compute` and `bytes`."""
    claims = Claims()
    removed = removals.read(store.root) if store else frozenset()
    files = ((item.content_hash, item.file.fresh) for task in tasks for item in read(task.files))
    for number, batch in enumerate(batched(files, lambda _: 1, BATCH_FILES)):
        hashes = list({content_hash for content_hash, _ in batch if content_hash} - removed)
        first_batches = claims(number, hashes)
        first_seen_here = [key for key, first in zip(hashes, first_batches, strict=True) if first == number]
        to_compute, feature_bytes = _missing_features(store, first_seen_here, specs)
        new_rows = [content_hash for content_hash, is_fresh in batch if is_fresh]
        yield Counter(
            seen=len(batch),
            new=len(new_rows) - new_rows.count(None),
            to_compute=to_compute,
            bytes=feature_bytes + CATALOG_ROW_BYTES * len(new_rows),
        )


def _missing_features(store: FeatureStore | None, hashes: list[str], specs: dict[str, Spec]) -> tuple[int, int]:
    """How many of these pictures lack any of the feature sets, and the bytes of what they lack."""
    lacks_any = np.zeros(len(hashes), bool)
    total_bytes = 0
    for name, spec in specs.items():
        lacks_set = ~pooling.has_or_can_fill(store, name, hashes) if store else np.ones(len(hashes), bool)
        tag_bytes = TAG_BYTES if name == manifest.EMBEDDING else 0
        total_bytes += int(lacks_set.sum()) * (spec.row_bytes + ROW_EXTRA_BYTES + tag_bytes)
        lacks_any |= lacks_set
    return int(lacks_any.sum()), total_bytes
