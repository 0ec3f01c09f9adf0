"""`status`: what a store holds, in numbers. It reads summaries, and opens no shard and no part of the catalog."""

from collections import Counter
from typing import Any

from stores import catalog, manifest, parquet, runs
from stores.files import StrPath, folder_bytes, human_bytes
from stores.names import escape, printable
from stores.store import FeatureStore

LISTED = 10  # the most sources and runs that the text shows; JSON has them all


def status(store: StrPath = "store") -> dict[str, Any]:
    """What `pool5 status --json` prints."""
    reader = FeatureStore(store)
    snapshot = reader.current_catalog()
    counts = snapshot.total(lambda part: part.statuses)
    sets = {}
    for name, recipe in reader.recipes.items():
        feature_set = reader.feature_set(name)
        feature_set.require_undamaged()
        index = feature_set.refresh()
        sets[name] = {"images": index.count, "shards": len(index.files), "bytes": index.size, "recipe": recipe}
    stored_by_run = snapshot.total(lambda part: part.runs)
    return {
        "store": escape(str(reader.root)),
        "format": manifest.read(reader.root)["format"],
        "bytes": store_bytes(reader),
        "seen": sum(counts.values()),
        **{name: counts.get(name, 0) for name in (catalog.STORED, catalog.SET_ASIDE, catalog.IGNORED)},
        "reasons": snapshot.total(lambda part: part.reasons),
        "sources": snapshot.total(lambda part: {part.source: part.rows} if part.rows else {}),
        "runs": [runs.as_json(run, stored_by_run) for run in reader.run_records()],
        "feature_sets": sets,
        "tables": {path.stem: parquet.row_count(path) for path in sorted(reader.root.glob("tables/*.parquet"))},
    }


def store_bytes(store: FeatureStore) -> int:
    """The store's size. That of the shards comes from their indexes, which is faster than asking each file."""
    names = manifest.recipes(store.root)
    shard_bytes = sum(store.feature_set(name).refresh().size for name in names)
    return shard_bytes + folder_bytes(store.root, skip=names)


def describe(state: dict[str, Any]) -> str:
    """The result of `status` as text."""
    lines = [
        f"{state['store']}: {human_bytes(state['bytes'])}, format {state['format']}",
        f"{state['seen']:,} files seen: {state['stored']:,} stored, {state['set_aside']:,} set aside, "
        f"{state['ignored']:,} ignored",
    ]
    sets = {
        f"{name:<14} {human_bytes(entry['bytes']):>9} in {entry['shards']:,} shards": entry["images"]
        for name, entry in state["feature_sets"].items()
    }
    largest_sources = dict(Counter(state["sources"]).most_common(LISTED))
    latest_runs = {_run_line(run): run["stored"] for run in state["runs"][-LISTED:]}
    sections = {
        "Distinct images in each feature set": sets,
        "Files by source" + _note_if_cut("largest", len(state["sources"])): largest_sources,
        "Stored files by run" + _note_if_cut("latest", len(state["runs"])): latest_runs,
        "Set aside": state["reasons"],
        "Table rows": state["tables"],
    }
    for title, counts in sections.items():
        if counts:
            lines += ["", title, *(f"{count:>12,}  {printable(name)}" for name, count in counts.items())]
    return "\n".join(lines)


def _note_if_cut(kind: str, total: int) -> str:
    return f" (the {LISTED} {kind} of {total:,}; --json has all)" if total > LISTED else ""


def _run_line(run: dict[str, Any]) -> str:
    inputs = ", ".join(run["inputs"][:2])
    if len(run["inputs"]) > 2:
        inputs += f" and {len(run['inputs']) - 2:,} more"
    shard = f", shard {run['shard']}" if run["shard"] else ""
    return f"{run['id']}  {run['started']}  {run['outcome']}  {run['command']} {inputs}{shard}"
