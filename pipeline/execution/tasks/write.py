"""Writing a shard's features and tags to the store."""

import functools
from itertools import compress
from pathlib import Path

import numpy as np

from pipeline.items import Item, Job, Refusal
from pipeline.tags import tagging
from stores import journal, manifest
from stores.errors import Pool5Error
from stores.names import full_path
from stores.shards import NonFinite, write_shard


def check_run_is_live(job: Job) -> None:
    """Fail unless this process sees the store, and the run is still the store's writer."""
    if not job.folder.is_dir():
        raise Pool5Error(
            f"A worker cannot see this run in {job.store}. Every worker needs the store mounted at that same path."
        )


def note_paths(job: Job, task: int, items: list[Item]) -> None:
    """Write the items' paths to the journal, so that `remove` finds their features if no catalog row follows."""
    check_run_is_live(job)
    paths = [full_path(item.file.source, item.path) for item in items]
    hashes = [str(item.content_hash) for item in items]
    journal.note(job.store, paths, hashes, task)


def write_features(job: Job, set_name: str, items: list[Item], arrays: list[np.ndarray]) -> None:
    """Write one shard of one feature set. An item whose features are not finite is refused and left out."""
    check_run_is_live(job)
    hashes = [str(item.content_hash) for item in items]
    try:
        write_shard(job.store / set_name, hashes, *arrays)
    except NonFinite as error:
        for item in compress(items, error.bad):
            item.refuse(Refusal(f"features not finite: {set_name} overflowed", retry=True))
        is_finite = ~error.bad
        if is_finite.any():
            write_features(job, set_name, list(compress(items, is_finite)), [array[is_finite] for array in arrays])
        return
    if set_name == manifest.EMBEDDING:
        tagging.write(job.store, _vocabularies(job.store), hashes, arrays[0])


@functools.cache  # a worker process serves one run, during which they cannot change
def _vocabularies(store: Path) -> tagging.Vocabularies:
    return tagging.vocabularies(store)
