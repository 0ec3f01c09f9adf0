"""One self-contained HTML page about a store."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow.compute as pc

from pipeline.networks.spec import by_preference
from pipeline.report.cards import make_cards
from pipeline.report.clusters import largest_clusters
from pipeline.report.counts import BYTES, SIDES, Counts
from stores import FeatureStore, catalog, manifest, parquet
from stores.errors import InputError
from stores.files import StrPath, atomic_path, human_bytes
from stores.index import Index
from stores.names import full_path
from stores.sets import FeatureSet
from stores.upkeep.status import status

TEMPLATE = Path(__file__).with_name("page.html")
COMMON_TAGS = 20
TOP_TAGS = 5


def report(store: StrPath = "store", out: StrPath = "report.html") -> Path:
    """Write the page. It reads a few dozen images for thumbnails, and does without those that have gone."""
    out = Path(out)
    reader = FeatureStore(store)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out is {out}. Name an HTML file, such as report.html.")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,}".format, "share": _share, "bytes": human_bytes}
    environment.globals["full_path"] = full_path
    facts = reader.current_catalog().retrying(lambda current: _facts(reader, Counts(current)))
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(facts)
    try:
        with atomic_path(out) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another place.") from None
    return out


def _facts(store: FeatureStore, counts: Counts) -> dict[str, Any]:
    """The template's variables."""
    # A user's vocabulary may be so short that every image's first few tags are all of it.
    tag_sets = {
        name: TOP_TAGS if name == manifest.DEFAULT_TAGS else 1
        for name, recipe in store.recipes.items()
        if recipe["kind"] == "tags"
    }
    maps = [name for name in by_preference(store.recipes) if len(store.recipes[name]["shape"]) == 3]
    map_set = maps[0] if maps else None
    largest = largest_clusters(store, counts.rows_of)
    near_duplicates = [key for cluster in largest.clusters for key in cluster.shown] if largest else []
    shown = list(dict.fromkeys([*counts.repeats, *near_duplicates, *counts.samples]))
    cards = make_cards(store, counts.rows_of(shown), shown, tag_sets, map_set)
    return {
        "state": status(store.root),
        "written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "stored": counts.stored,
        "distinct": counts.distinct,
        "set_aside": counts.reasons(catalog.SET_ASIDE),
        "ignored": counts.reasons(catalog.IGNORED),
        "formats": dict(counts.formats.most_common()),
        "jpegs": sum(count for name, count in counts.formats.items() if name.upper() == "JPEG"),
        "progressive": counts.progressive,
        "sides": _labelled(counts.sides, SIDES, "{:,} px".format),
        "sizes": _labelled(counts.sizes, BYTES, lambda size: human_bytes(size).replace(".0", "")),
        "repeats": [(cards[key], count) for key, count in counts.repeats.items()],
        "largest": largest,
        "cards": cards,
        "common_tags": {name: _common_tags(store.feature_set(name), top) for name, top in tag_sets.items()},
        "samples": [cards[key] for key in counts.samples],
        "map_set": map_set,
    }


def _share(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _labelled(counts: np.ndarray, edges: tuple[int, ...], spell: Callable[[int], str]) -> dict[str, int]:
    """A histogram's counts, by the words for each range."""
    middle = [f"{spell(low)} to {spell(high)}" for low, high in pairwise(edges)]
    labels = [f"under {spell(edges[0])}", *middle, f"{spell(edges[-1])} or more"]
    return dict(zip(labels, counts.tolist(), strict=True))


def _common_tags(tags: FeatureSet, top: int) -> dict[str, Any]:
    """The labels that are most often among an image's first `top`, counted a shard at a time."""

    def count(index: Index) -> dict[str, Any]:
        images = 0
        totals = Counter[str]()
        for shard in index.files:
            labels = parquet.read(tags.folder / shard, ["labels"])["labels"]
            images += len(labels)
            totals.update(catalog.tally(pc.list_flatten(pc.list_slice(labels, 0, top))))
        return {"images": images, "top": top, "counts": dict(totals.most_common(COMMON_TAGS))}

    return tags.retrying(count)
