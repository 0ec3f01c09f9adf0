"""How much disk a run needs: for `--dry-run`, and for stopping before a run that cannot fit."""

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
        lines = [
            f"The run would see {about}{self.seen:,} files: {self.unchanged:,} unchanged, and {about}{self.new:,} new "
            "or changed pictures.",
            f"It would compute {about}{self.to_compute:,} images ({', '.join(self.features)}), which need "
            f"{about}{human_bytes(self.bytes_needed)}. The disk under {self.store} has {human_bytes(self.bytes_free)} "
            f"free{'' if self.bytes_needed <= self.bytes_free else ', which is too little'}.",
            "Nothing was changed.",
        ]
        return "\n".join(lines)


def _counts(store: FeatureStore | None, tasks: Iterable[Task], specs: dict[str, Spec]) -> Iterator[Counter[str]]:
    """Reads the tasks' files, and counts what they would add."""
    claims = Claims()
    removed = removals.read(store.root) if store else frozenset()
    found = ((item.content_hash, item.file.fresh) for task in tasks for item in read(task.files))
    for number, batch in enumerate(batched(found, lambda _: 1, 4096)):
        hashes = list({key for key, _ in batch if key} - removed)
        hashes = [key for key, first in zip(hashes, claims(number, hashes), strict=True) if first == number]
        counts = Counter(seen=len(batch), new=sum(bool(key and fresh) for key, fresh in batch))
        computed = np.zeros(len(hashes), bool)
        for name, spec in specs.items():
            lacking = ~pooling.held_once_filled(store, name, hashes) if store else np.ones(len(hashes), bool)
            row_bytes = spec.row_bytes + ROW_EXTRA_BYTES + TAG_BYTES * (name == manifest.EMBEDDING)
            counts["bytes"] += int(lacking.sum()) * row_bytes
            computed |= lacking
        counts["to_compute"] = int(computed.sum())
        counts["bytes"] += CATALOG_ROW_BYTES * sum(fresh for _, fresh in batch)
        yield counts


def preview(root: Path, store: FeatureStore | None, work: Plan, specs: dict[str, Spec], names: list[str]) -> Preview:
    every = max(1, round(work.size / SAMPLE_BYTES), round(work.files / SAMPLE_FILES))
    sample = list(islice(work.tasks(SAMPLE_TASK_IMAGES), 0, None, every))
    counts = sum(_counts(store, sample, specs), Counter())
    is_whole = sum(task.count for task in sample) == work.files
    scale = 1 if is_whole else work.size / max(1, sum(task.size for task in sample))
    to_fill = {name: pooling.rows_to_fill(store, name) for name in specs} if store else {}
    fill_bytes = sum(rows * (specs[name].row_bytes + ROW_EXTRA_BYTES) for name, rows in to_fill.items())
    return Preview(
        store=str(root),
        features=names,
        seen=work.unchanged.total() + round(scale * counts["seen"]),
        unchanged=work.unchanged.total(),
        new=round(scale * counts["new"]),
        to_compute=round(scale * counts["to_compute"]),
        bytes_needed=round(scale * counts["bytes"]) + fill_bytes,
        bytes_free=shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free,
        exact=is_whole,
    )


def check_space(store: FeatureStore, work: Plan, specs: dict[str, Spec], say: Callable[[str], None]) -> None:
    """Stop now if the disk cannot hold the result."""
    free = shutil.disk_usage(store.root).free
    estimate = sum(work.rows[name] * spec.row_bytes for name, spec in specs.items())
    if estimate <= free:
        return
    say("The disk may be too small. Hashing the files to find out, as copies and moved files take no space.")
    needed = 0
    for counts in _counts(store, work.tasks(), specs):
        needed += counts["bytes"]
        if needed > free:
            raise Pool5Error(
                f"The features need up to {human_bytes(max(estimate, needed))}, and the disk under {store.root} has "
                f"{human_bytes(free)} free. Free some space, use another --store, or ask for fewer --features."
            )
