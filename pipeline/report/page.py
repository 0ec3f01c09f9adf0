"""One self-contained HTML page about a store."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.report.cards import make_cards, with_depth
from pipeline.report.clusters import largest_clusters
from stores import FeatureStore, catalog, manifest, parquet, removals
from stores.errors import InputError
from stores.files import StrPath, atomic_path, human_bytes
from stores.names import full_path
from stores.sets import FeatureSet
from stores.upkeep.status import status

TEMPLATE = Path(__file__).with_name("page.html")
SAMPLES = 24
SAMPLE_DEPTH = 20_000_000  # archives are streamed, so the sample keeps to their first bytes
REPEATS = 8
EXAMPLES = 3  # files named for each reason
COMMON_TAGS = 20
TOP_TAGS = 5
SIDES = (64, 224, 512, 1024, 2048, 4096)
BYTES = (10_000, 100_000, 1_000_000, 10_000_000)
MAP_SETS = ("resnet50", "vgg16")  # preferred, in this order, to other sets with a map


def report(store: StrPath = "store", out: StrPath = "report.html") -> Path:
    """Write the page. It reads a few dozen images for thumbnails, and does without those that have gone."""
    out, reader = Path(out), FeatureStore(store)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out is {out}. Name an HTML file, such as report.html.")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,}".format, "share": _share, "bytes": human_bytes}
    environment.globals["full_path"] = full_path
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(_facts(reader))
    try:
        with atomic_path(out) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another place.") from None
    return out


def _facts(store: FeatureStore) -> dict[str, Any]:
    table = with_depth(store.catalog())
    removed = pc.is_in(table["content_hash"], pa.array(removals.read(store.root), pa.string()))
    stored = table.filter(pc.and_not(pc.equal(table["status"], catalog.STORED), removed))
    copies = stored.group_by("content_hash").aggregate([([], "count_all"), ("depth", "min")])

    by_hash = ("content_hash", "ascending")  # a random order, and the same one each time
    repeats = _first(copies.filter(pc.field("count_all") > 1), REPEATS, ("count_all", "descending"), by_hash)
    samples = list(_first(copies.filter(pc.field("depth_min") < SAMPLE_DEPTH), SAMPLES, by_hash))
    # A user's vocabulary may be so short that every image's first few tags are all of it.
    tag_sets = {
        name: TOP_TAGS if name == manifest.DEFAULT_TAGS else 1
        for name, recipe in store.recipes.items()
        if recipe["kind"] == "tags"
    }
    maps = [name for name, recipe in store.recipes.items() if len(recipe.get("shape", ())) == 3]
    map_set = next((name for name in (*MAP_SETS, *maps) if name in maps and not name.endswith("-flip")), None)
    largest = largest_clusters(store, stored)
    alike = [key for cluster in largest.clusters for key in cluster.shown] if largest else []
    cards = make_cards(store, stored, [*repeats, *alike, *samples], tag_sets, map_set)
    formats = catalog.tally(stored["format"])
    return {
        "state": status(store.root),
        "written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "stored": len(stored),
        "distinct": len(copies),
        "set_aside": _reasons(table, catalog.SET_ASIDE),
        "ignored": _reasons(table, catalog.IGNORED),
        "formats": formats,
        "jpegs": sum(count for name, count in formats.items() if name.upper() == "JPEG"),
        "progressive": pc.sum(stored["progressive"]).as_py() or 0,
        "sides": _histogram(pc.max_element_wise(stored["width"], stored["height"]), SIDES, "{:,} px".format),
        "sizes": _histogram(stored["size"], BYTES, lambda size: human_bytes(size).replace(".0", "")),
        "repeats": [(cards[key], count) for key, count in repeats.items()],
        "largest": largest,
        "cards": cards,
        "common_tags": {name: _common_tags(store.feature_set(name), top) for name, top in tag_sets.items()},
        "samples": [cards[key] for key in samples],
        "map_set": map_set,
    }


def _first(copies: pa.Table, count: int, *order: tuple[str, str]) -> dict[str, int]:
    rows = copies.take(pc.select_k_unstable(copies, count, order)).to_pylist() if len(copies) else []
    return {row["content_hash"]: row["count_all"] for row in rows}


def _share(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _reasons(table: pa.Table, wanted: str) -> list[dict[str, Any]]:
    rows = table.select(["source", "path", "reason"]).filter(pc.equal(table["status"], wanted))
    found = []
    for kind, count in catalog.reason_tally(rows["reason"]).items():
        alike = pc.or_(pc.equal(rows["reason"], kind), pc.starts_with(rows["reason"], f"{kind}:"))
        found.append({"kind": kind, "count": count, "examples": rows.filter(alike)[:EXAMPLES].to_pylist()})
    return found


def _histogram(column: pa.ChunkedArray, edges: tuple[int, ...], spell: Callable[[int], str]) -> dict[str, int]:
    counts = np.bincount(np.searchsorted(edges, column.drop_null().to_numpy(), side="right"), minlength=len(edges) + 1)
    middle = [f"{spell(low)} to {spell(high)}" for low, high in pairwise(edges)]
    return dict(zip([f"under {spell(edges[0])}", *middle, f"{spell(edges[-1])} or more"], counts.tolist(), strict=True))


def _common_tags(tags: FeatureSet, top: int) -> dict[str, Any]:
    """The labels that are most often among an image's first `top`, counted a shard at a time."""
    names: dict[str, int] = {}

    def count(path: Path) -> tuple[int, np.ndarray, np.ndarray]:
        labels = parquet.read(path, ["labels"])["labels"]
        tally = catalog.tally(pc.list_flatten(pc.list_slice(labels, 0, top)))
        numbers = [names.setdefault(label, len(names)) for label in tally]
        return len(labels), np.array(numbers, np.int32), np.array(list(tally.values()), np.int32)

    shards = tags.retrying(lambda index: [count(tags.folder / name) for name in index.files])
    totals = np.zeros(len(names), np.int64)
    for _, numbers, counts in shards:
        totals[numbers] += counts
    common = Counter(dict(zip(names, totals.tolist(), strict=True))).most_common(COMMON_TAGS)
    return {"images": sum(images for images, _, _ in shards), "top": top, "counts": dict(common)}
