"""What a store holds, in numbers."""

from typing import Any

import pyarrow.compute as pc

from stores import catalog, manifest, parquet
from stores.files import StrPath, folder_bytes, human_bytes, read_all
from stores.names import escape
from stores.store import FeatureStore


def status(store: StrPath = "store") -> dict[str, Any]:
    reader = FeatureStore(store)
    table = reader.catalog(["source", "status", "reason"])
    counts = catalog.tally(table["status"])
    set_aside = table["reason"].filter(pc.equal(table["status"], catalog.SET_ASIDE))
    sets = {}
    for name, recipe in reader.recipes.items():
        folder = reader.root / name
        if recipe["kind"] == "tags":
            rows = read_all(folder, ".parquet", parquet.row_count)
        else:
            if damage := reader.feature_set(name).damage:
                raise damage[0]
            rows = [len(shard.keys) for shard in reader.feature_set(name).shards]
        size = folder_bytes(folder) if folder.is_dir() else 0
        sets[name] = {"images": sum(rows), "shards": len(rows), "bytes": size, "recipe": recipe}
    return {
        "store": escape(str(reader.root)),
        "format": manifest.FORMAT,
        "bytes": folder_bytes(reader.root),
        "seen": len(table),
        **{name: counts.get(name, 0) for name in (catalog.STORED, catalog.SET_ASIDE, catalog.IGNORED)},
        "reasons": catalog.reason_tally(set_aside),
        "sources": catalog.tally(table["source"]),
        "feature_sets": sets,
        "tables": {path.stem: parquet.row_count(path) for path in sorted(reader.root.glob("tables/*.parquet"))},
    }


def describe(state: dict[str, Any]) -> str:
    lines = [
        f"{state['store']}: {human_bytes(state['bytes'])}, format {state['format']}",
        f"{state['seen']:,} files seen: {state['stored']:,} stored, {state['set_aside']:,} set aside, "
        f"{state['ignored']:,} ignored",
    ]
    sets = {
        f"{name:<14} {human_bytes(entry['bytes']):>9} in {entry['shards']:,} shards": entry["images"]
        for name, entry in state["feature_sets"].items()
    }
    sections = {
        "Distinct images in each feature set": sets,
        "Files by source": state["sources"],
        "Set aside": state["reasons"],
        "Table rows": state["tables"],
    }
    for title, counts in sections.items():
        if counts:
            lines += ["", title, *(f"{count:>12,}  {name}" for name, count in counts.items())]
    return "\n".join(lines)
