"""The plan of a run: the files that it must read, cut into tasks. `rerun.py` decides which files those are."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pyarrow as pa

from pipeline.execution.rerun import name_matches, select_all, select_files
from pipeline.inputs import formats, listing
from pipeline.inputs.spool import Spool
from pipeline.items import Task
from stores import FeatureStore

# The most that one task gets, unless a single archive or a picture with its sidecars is more.
TASK_IMAGES = 512
TASK_FILES = 8192
TASK_BYTES = 256 << 20
ARCHIVED_IMAGE_BYTES = 100_000  # a guess, for estimates only


@dataclass
class Plan:
    """The files to read, and what is known without reading any."""

    fields: tuple[str, ...] = ()  # of the crawl's metadata, beyond the standard ones
    to_read: Spool = field(default_factory=Spool)  # batches of the listing, with `fresh`, `was_stored` and `images`
    file_count: int = 0
    total_bytes: int = 0
    has_archives: bool = False
    estimated_images: int = 0
    estimated_rows: Counter[str] = field(default_factory=Counter)  # that each feature set will gain
    # The last three are those of `rerun.FilesToRead`, for the whole listing.
    unchanged: Counter[str] = field(default_factory=Counter)
    retried: set[str] = field(default_factory=set)
    outer_sources: dict[str, str] = field(default_factory=dict)

    def add_files(self, files: pa.Table, sets: list[str]) -> None:
        is_archive = name_matches(files, formats.ARCHIVE_NAME)
        images = _estimate_images(files, is_archive)
        kept_columns = files.select([*Task.COLUMNS, "file", "group"])
        self.to_read.append(kept_columns.append_column("images", pa.array(images)))

        self.file_count += len(files)
        self.total_bytes += int(files["size"].to_numpy().sum())
        self.has_archives |= bool(is_archive.any())
        self.estimated_images += int(images.sum())
        new_images = int(images[files["fresh"].to_numpy()].sum())
        self.estimated_rows.update(dict.fromkeys(sets, new_images))

    def tasks(self, images_per_task: int = TASK_IMAGES) -> Iterator[Task]:
        numbers = count()
        for files in self.to_read:
            for task_files in _cut_into_tasks(files, images_per_task):
                yield Task.of(next(numbers), task_files, self.fields)


def plan(store: FeatureStore | None, batches: Iterable[pa.Table], sets: list[str], fields: Sequence[str]) -> Plan:
    """Plan a run that wants these feature sets and metadata fields. `store` is None when there is none yet."""
    result = Plan(tuple(fields))
    for files in batches:
        selection = select_files(store, files, sets, fields) if store else select_all(files)
        if len(selection.to_read):
            result.add_files(selection.to_read, sets)
        result.estimated_rows.update(selection.missing_rows)
        result.unchanged.update(selection.unchanged)
        result.retried.update(selection.retried)
        result.outer_sources.update(selection.outer_sources)
    return result


def _estimate_images(files: pa.Table, is_archive: np.ndarray) -> np.ndarray:
    """How many images each file probably holds, from its name and size."""
    is_no_image = name_matches(files, formats.SIDECAR_NAME) | name_matches(files, formats.SYSTEM_NAME)
    images_if_archive = files["size"].to_numpy() // ARCHIVED_IMAGE_BYTES + 1
    return np.where(is_archive, images_if_archive, ~is_no_image)


def _cut_into_tasks(files: pa.Table, images_per_task: int) -> Iterator[pa.Table]:
    """Cuts fall only between groups, so a picture and its sidecars are in the same task."""
    group_starts = np.flatnonzero(listing.starts(files["group"]))
    # Running totals at the start of each group, and at the end of the last.
    files_before = np.append(group_starts, len(files))
    images_before = np.append(0, files["images"].to_numpy().cumsum())[files_before]
    bytes_before = np.append(0, files["size"].to_numpy().cumsum())[files_before]
    limits = [(files_before, TASK_FILES), (images_before, images_per_task), (bytes_before, TASK_BYTES)]

    start = 0
    while start < len(group_starts):
        first_over_limit = min(np.searchsorted(totals, totals[start] + limit, "right") for totals, limit in limits)
        end = max(int(first_over_limit) - 1, start + 1)  # a task has at least one group
        yield files[files_before[start] : files_before[end]]
        start = end
