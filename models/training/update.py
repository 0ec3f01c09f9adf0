"""`update`: add labelled rows to a finished run, in a new run folder."""

import logging
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.pictures.store import OptionalStore
from models.resources import Resources
from models.runs.folder import REPORT, claim, held_out
from models.runs.report import write_report
from models.runs.results import Evaluation
from models.runs.rows import check_earlier, earlier_rows
from models.runs.run import Run, load
from models.training.train import train_on
from stores.errors import InputError
from stores.keys import content_hash
from stores.tables import ColumnMapping, Table, TableSource, bind_images, pictures
from stores.tables.imported import with_rows
from stores.tables.table import HASH_COLUMN

NOT_MEASURED_AGAIN = "These results are from the last full `train`. The run has been updated since."

log = logging.getLogger("pool5")


def update(
    run: Path | str,
    data: TableSource,
    store: Path | str = "store",
    out: Path | str | None = None,
    *,
    earlier: TableSource | None = None,
    images_root: Path | str | None = None,
    missing_images: str = "error",
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
    device: str | torch.device | None = None,
    weights: Path | str | None = None,
    progress: bool = True,
) -> Run:
    """A new run that knows `data` too. A model that cannot take rows in is trained again, on all of them.

    `earlier` is then the table that `run` was trained on, and is needed only if the run has not kept it.
    """
    started = time.perf_counter()
    old = load(run, store, device=device, weights=weights, progress=progress)
    kind = old.model.kind
    new = old.columns.read(kind, data, columns, encoding, labelled=True)
    # A run of format 1 is trained again, because it would score differently once saved in today's format.
    if old.model.can_update and not old.model.is_format_1:
        if earlier is not None:
            raise InputError(f"{run} takes new rows in without its earlier ones. Leave out --earlier.")
        with old.bound(new, data, images_root, missing_images) as new:
            return _add_rows(old, new, out, started)

    resources = Resources(store, device, weights, progress)
    needs_store = bool(old.description["recipes"]) or resources.store.exists

    def bound(table: Table) -> Table:
        if needs_store:
            return bind_images(table, store, images_root, missing_images)
        return table.without_column(HASH_COLUMN)

    if earlier is None:
        known = earlier_rows(old.folder, old.seen, new, resources.store.path)
    else:
        known = old.columns.read(kind, earlier, columns, encoding, labelled=True)
        check_earlier(old.folder, old.seen, known, new)
    table = bound(new) if known is None else with_rows(bound(known), bound(new))
    if known is not None and not _folds(new) <= _folds(known):
        log.info("The new rows are not in the earlier rows' folds, so the fold column is not used.")
        table = table.without_column("fold")
    table = _without_absent_pictures(table, resources.store, missing_images)
    updates = _update_history(old, new, trained_again=True, train_due=[])
    return train_on(old.description["model"], old.model.config, table, resources, out, started, {"updates": updates})


def describe(run: Run) -> str:
    """What the last update did, for the terminal."""
    last = run.metrics["updates"][-1]
    kind = run.model.kind
    if last["trained_again"]:
        lines = [
            f"This model cannot take rows in, so it was trained again on {run.metrics['rows']['all']:,} {kind}, "
            f"{last['rows']:,} of them from --data. On the test part:",
            held_out(run.folder).summary(),
        ]
    else:
        lines = [f"Added {last['rows']:,} {kind}."]
    if run.train_due:
        lines += ["A full `train` is due:", *(f"  {reason}" for reason in run.train_due)]
    return "\n".join([*lines, f"Saved {run.folder}"])


def _add_rows(old: Run, new: Table, out: Path | str | None, started: float) -> Run:
    """Update `old`'s model in place, and save it as a new run."""
    model = old.model
    if old.description["recipes"] and not model.resources.store.exists:
        log.warning(f"There is no store at {model.resources.store.path}, so no picture is dropped as removed.")
    fingerprint = content_hash(f"{old.description['data']} {new.fingerprint()}".encode())
    description = old.description | {"data": fingerprint}
    with claim(out, description) as folder:
        train_due = _merged_reasons(old.train_due, model.update(new))
        seen = np.union1d(old.seen, model.learned_rows(new))
        test = Evaluation.from_json(old.metrics["test"])
        test.notes = list(dict.fromkeys([NOT_MEASURED_AGAIN, *test.notes]))
        added = old.metrics["rows"].get("added by updates", 0) + len(new)
        metrics = old.metrics | {
            "test": test.to_json(),
            "rows": old.metrics["rows"] | {"in the saved model": len(seen), "added by updates": added},
            "updates": _update_history(old, new, trained_again=False, train_due=train_due),
            "seconds": round(time.perf_counter() - started, 1),
        }
        # Without the examples, whose pictures may have been removed since.
        write_report(folder / REPORT, description, metrics, test, model.resources.store)
        run = Run(folder, model, metrics, seen, old.columns, description)
        run.save(old.tag_vocabularies)
    return run


def _merged_reasons(earlier: list[str], new: list[str]) -> list[str]:
    """A reason lasts until the next `train`. One that differs from an earlier one only in its counts replaces it."""
    by_wording = {re.sub(r"\d[\d,]*", "", reason): reason for reason in (*earlier, *new)}
    return list(by_wording.values())


def _update_history(old: Run, new: Table, trained_again: bool, train_due: list[str]) -> list[dict[str, Any]]:
    """For metrics.json: each update since `train`, this one last."""
    at = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    this = {"at": at, "rows": len(new), "trained_again": trained_again, "train_due": train_due}
    return [*old.metrics.get("updates", []), this]


def _folds(table: Table) -> set[str | None]:
    return set(table["fold"]) if "fold" in table else {None}


def _without_absent_pictures(table: Table, store: OptionalStore, missing_images: str) -> Table:
    """Removed pictures are always masked. Others that the store lacks are an error, unless they are to be masked."""
    table = table.without_pictures(store.removed())
    contents = pictures.distinct(table.image_hashes)
    missing = set(contents).difference(store.opened.sets_holding(contents)) if contents else set()
    if missing and missing_images == "error":
        raise InputError(
            f"The run must be trained again, and the store {store.path} lacks {len(missing):,} of its "
            f"{len(contents):,} pictures. Name the --store that it was trained from, extract them again, or pass "
            "--missing-images mask to go without them."
        )
    return table.without_pictures(missing)
