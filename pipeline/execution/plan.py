"""Which files a run must read: the listing, less what the catalog shows to be done."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs import formats
from pipeline.inputs.read import read
from pipeline.items import READER_VERSION, Task
from pipeline.specs import Spec
from stores import FeatureStore, catalog
from stores.errors import Pool5Error
from stores.files import human_bytes
from stores.keys import as_keys
from stores.names import full_path, unescape

TASK_IMAGES = 512
TASK_FILES = 8192
TASK_BYTES = 256 << 20
ARCHIVED_IMAGE_BYTES = 100_000  # a guess, for estimates only
# Files whose rows an earlier reader may have got wrong without setting any aside.
MISREAD_NAME = r"(?i)\.(parquet|arrow|tgz|tar\.(gz|bz2|xz)|np[yz]|h5)$"
MISJUDGED_FORMATS = ["TIFF", "HEIF", "AVIF", "WEBP", "BMP", "PPM", "JPEG2000"]  # camera RAW, HDR or zeros passed


@dataclass
class Plan:
    todo: dict[str, pa.Table] = field(default_factory=dict)  # by source: File's fields, and `images`
    rows: Counter[str] = field(default_factory=Counter)  # an estimate of what each set will gain
    unchanged: Counter[str] = field(default_factory=Counter)  # catalog rows, by status
    retries: set[tuple[str, str]] = field(default_factory=set)  # set-aside rows that this run confirms or drops

    def total(self, column: str) -> int:
        return sum(pc.sum(table[column], min_count=0).as_py() for table in self.todo.values())

    @property
    def files(self) -> int:
        return sum(map(len, self.todo.values()))

    @property
    def has_archives(self) -> bool:
        return any(pc.any(_named(table, formats.ARCHIVE_NAME)).as_py() for table in self.todo.values())

    def tasks(self, images_each: int = TASK_IMAGES) -> Iterator[Task]:
        files = pa.concat_tables(self.todo.values())
        images, size = (np.append(0, np.cumsum(files[name].to_numpy())) for name in ("images", "size"))
        start, numbers = 0, count()
        while start < len(files):
            most = (
                np.searchsorted(images, images[start] + images_each, "right"),
                np.searchsorted(size, size[start] + TASK_BYTES, "right"),
            )
            end = int(np.clip(min(most) - 1, start + 1, start + TASK_FILES))
            yield Task.of(next(numbers), files[start:end])
            start = end


def _named(table: pa.Table, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(table["path"], pattern)


def _likely_images(files: pa.Table) -> np.ndarray:
    other = pc.or_(_named(files, formats.SIDECAR_NAME), _named(files, formats.SYSTEM_NAME)).to_numpy()
    archived = files["size"].to_numpy() // ARCHIVED_IMAGE_BYTES + 1
    return np.where(_named(files, formats.ARCHIVE_NAME).to_numpy(), archived, ~other)


def plan(store: FeatureStore, listings: dict[str, pa.Table], names: list[str]) -> Plan:
    result = Plan()
    everything = store.catalog(["source", "path", "archive", "stamp", "status", "retry", "content_hash", "format"])
    for source, files in listings.items():
        mine = pc.equal(everything["source"], source)
        rows = everything if pc.all(mine).as_py() else everything.filter(mine)
        at = pc.index_in(catalog.file_column(rows).cast(pa.large_string()), files["path"]).fill_null(-1).to_numpy()
        same, outdated = _compare_stamps(rows, files, at)
        retry, stored = rows["retry"].to_numpy(), pc.equal(rows["status"], catalog.STORED).to_numpy()

        # The shards themselves say what is there, so that lost features are computed again.
        unfinished, lacking = retry | outdated, {}
        keys = as_keys(rows["content_hash"].filter(same & stored))
        for name in names:
            held = store.feature_set(name).index.has(keys) if name in store.recipes else np.zeros(len(keys), bool)
            unfinished[same & stored] |= ~held
            lacking[name] = int((~held).sum())

        fresh, was_stored = np.ones(len(files), bool), np.zeros(len(files), bool)
        fresh[at[same]], was_stored[at[stored & (at >= 0)]] = False, True
        todo = fresh.copy()
        todo[at[same & unfinished]] = True
        result.unchanged.update(catalog.tally(rows["status"].filter(same & ~todo[at])))
        unread = retry & pc.is_null(rows["content_hash"]).to_numpy()
        for path, listed in zip(rows["path"].filter(unread).to_pylist(), at[unread] >= 0, strict=True):
            if listed or is_past(source, path):
                result.retries.add((source, path))
        if todo.any():
            files = files.append_column("fresh", pa.array(fresh)).append_column("was_stored", pa.array(was_stored))
            files = files.filter(todo).sort_by("path")
            images = _likely_images(files)
            result.todo[source] = files.append_column("images", pa.array(images)).append_column(
                "source", pa.DictionaryArray.from_arrays(np.zeros(len(files), np.int8), [source])
            )
            result.rows.update(
                {name: old + int(images[files["fresh"].to_numpy()].sum()) for name, old in lacking.items()}
            )
    return result


def _compare_stamps(rows: pa.Table, files: pa.Table, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rows describe their file as it is now, and which of those this reader might write otherwise.

    `at` is each row's place in `files`, or -1. A stamp counts the reader's version in, so a row tells who wrote it.
    """
    versions_behind = np.where(at >= 0, files["stamp"].to_numpy()[at] - rows["stamp"].to_numpy(), -1)
    current = versions_behind == 0
    was_read_again = np.zeros(len(files), bool)
    was_read_again[at[current]] = True
    earlier = (versions_behind > 0) & (versions_behind <= READER_VERSION) & ~was_read_again[at]
    if not earlier.any():
        return current, earlier
    misread = _named(files, MISREAD_NAME).to_numpy()[at]
    misjudged = pc.is_in(rows["format"], pa.array(MISJUDGED_FORMATS)).to_numpy()
    set_aside = pc.equal(rows["status"], catalog.SET_ASIDE).to_numpy()
    return current | earlier, earlier & (misread | misjudged | set_aside)


def is_past(source: str, path: str) -> bool:
    """Whether something that could not be read has since gone, or is a folder that now can be."""
    location = unescape(full_path(source, path))
    return "://" not in source and (
        not os.path.lexists(location) or (os.path.isdir(location) and os.access(location, os.R_OK))
    )


def check_space(store: FeatureStore, work: Plan, specs: dict[str, Spec], say: Callable[[str], None]) -> None:
    """Stop now if the disk cannot hold the result."""
    free = shutil.disk_usage(store.root).free
    estimate = sum(work.rows[name] * spec.row_bytes for name, spec in specs.items())
    if estimate <= free:
        return
    say("The disk may be too small. Hashing the files to find out, as copies and moved files take no space.")
    needed, counted = 0, set[str]()
    for task in work.tasks():
        hashes = list({item.content_hash for item in read(task.files) if item.content_hash} - counted)
        counted.update(hashes)
        for name, spec in specs.items():
            held = store.feature_set(name).index.has(hashes).sum() if name in store.recipes else 0
            needed += (len(hashes) - held) * spec.row_bytes
        if needed > free:
            raise Pool5Error(
                f"The features need up to {human_bytes(max(estimate, needed))}, and the disk under {store.root} has "
                f"{human_bytes(free)} free. Free some space, use another --store, or ask for fewer --features."
            )
