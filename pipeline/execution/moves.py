"""Giving a crawl's rows their new place, when it was moved or is now named by a parent folder.

A folder or an archive has moved when nothing is left at its old place, and its pictures are at the new one under the
same names. A few reposts are no move, so most of the pictures must be there, and hardly any may differ.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs import presence
from stores import catalog
from stores.catalog import history
from stores.catalog.reader import Match
from stores.catalog.writer import CatalogWriter
from stores.errors import Pool5Error
from stores.index import Hits
from stores.keys import packed
from stores.names import holds

SAMPLE = 512  # rows of each new part, whose contents are looked for elsewhere
MOST_COPIES = 20  # a content with more is a placeholder, which says nothing of a move
LEAST_FOUND = 0.5  # of the old place's pictures
LEAST_AGREEING = 0.9  # of the names that both places have


class Move(NamedTuple):
    """Two full paths, and the source that holds the new one."""

    old: str
    new: str
    source: str


def adopt(writer: CatalogWriter, outer_sources: dict[str, str]) -> None:
    for name, part in list(writer.parts.items()):
        if part.source in outer_sources:
            writer.replace(name, history.under_source(writer.read(name), outer_sources[part.source]))


def follow(writer: CatalogWriter, run: str) -> int:
    """Look for the old places of this run's pictures. Returns how many rows moved."""
    tried: set[Move] = set()
    is_empty: dict[str, bool] = {}
    moves = []
    for batch in writer.batches(name for name, part in writer.parts.items() if part.runs.get(run)):
        for old, new in _copies(writer, pa.concat_tables(_sample(writer, name, run) for name in batch)):
            for move in _places(old, new):
                if move.old not in is_empty:
                    is_empty[move.old] = _is_empty(move.old)
                if is_empty[move.old]:
                    moves += [move] if move not in tried else []
                    tried.add(move)
                    break
    return sum(_carry_out(writer, move) for move in moves if _is_confirmed(writer, move))


def _is_empty(place: str) -> bool:
    with suppress(Pool5Error):  # such as a bucket that this machine cannot reach
        return presence.is_empty(place)
    return False


def _sample(writer: CatalogWriter, part: str, run: str) -> pa.Table:
    """The first, the middle and the last picture of each folder or archive."""
    rows = writer.read(part, ["source", "path", "content_hash", "status", "run"])
    rows = rows.filter((pc.field("status") == catalog.STORED) & (pc.field("run") == run))
    folders = pc.replace_substring_regex(rows["path"], "[^/]*$", "", max_replacements=1)
    starts = np.unique(pc.index_in(folders, pc.unique(folders)).to_numpy(), return_index=True)[1]
    stops = np.append(starts[1:], len(rows))
    chosen = np.unique([starts, (starts + stops) // 2, stops - 1])
    return rows.take(chosen[:: len(chosen) // SAMPLE + 1])


def _copies(writer: CatalogWriter, sample: pa.Table) -> Iterator[tuple[Match, Match]]:
    """Each other row that has a sampled row's content, with that row."""
    hashes = sample["content_hash"].unique()
    hits = writer.index.find(packed(hashes))
    counts = np.bincount(hits.queries, minlength=len(hashes))[hits.queries]
    hits = Hits(*(column[(counts > 1) & (counts <= MOST_COPIES)] for column in hits))
    sampled = set(catalog.full_paths(sample).to_pylist())
    for matches in writer.matches(hits, len(hashes)):
        yield from ((old, new) for new in matches if new.path in sampled for old in matches if old is not new)


def _places(old: Match, new: Match) -> Iterable[Move]:
    """The moves that would explain the two paths, from the widest, which is no wider than either's source."""
    old_parts, new_parts = old.path.split("/"), new.path.split("/")
    for depth in range(min(len(old_parts), len(new_parts)) - 1, 0, -1):
        move = Move("/".join(old_parts[:-depth]), "/".join(new_parts[:-depth]), str(new.source))
        is_inside = move.old and holds(str(old.source), move.old) and holds(move.source, move.new)
        if is_inside and old_parts[-depth:] == new_parts[-depth:]:
            yield move


def _old_parts(writer: CatalogWriter, move: Move) -> list[str]:
    return [name for name, part in writer.parts.items() if part.may_hold(move.old)]


def _is_moved(rows: pa.Table, move: Move) -> np.ndarray:
    return catalog.is_under(catalog.with_column(rows, "path", catalog.file_column(rows)), move.old)


def _at_new_place(rows: pa.Table, move: Move) -> pa.Table:
    return history.under_source(rows, move.source, moved=(move.old, move.new))


def _is_confirmed(writer: CatalogWriter, move: Move) -> bool:
    pictures = named_alike = agreeing = 0
    columns = ["source", "path", "archive", "content_hash", "status", "url"]
    for batch in writer.batches(_old_parts(writer, move)):
        rows = writer.table(columns, batch).filter(pc.field("status") == catalog.STORED)
        rows = _at_new_place(rows.filter(_is_moved(rows, move)), move)
        pictures += len(rows)
        paths = catalog.full_paths(rows).combine_chunks()
        for parts in writer.batches(writer.parts_with(paths)):
            there = writer.table(columns, parts)
            here = rows.take(pc.index_in(catalog.full_paths(there), paths))
            same_url = pc.equal(here["url"], there["url"]).fill_null(True)
            named_alike += len(here) - here["path"].null_count
            agreeing += pc.sum(pc.and_(pc.equal(here["content_hash"], there["content_hash"]), same_url)).as_py() or 0
    return agreeing > 0 and agreeing >= LEAST_FOUND * pictures and agreeing >= LEAST_AGREEING * named_alike


def _carry_out(writer: CatalogWriter, move: Move) -> int:
    """The rows at the new place count, and keep the old ones' runs and histories."""
    count = 0
    pending = _old_parts(writer, move)
    looked_at = set()
    while pending:
        moved = []
        for name in next(writer.batches(pending)):
            rows = writer.read(name)
            is_moved = _is_moved(rows, move)
            looked_at.add(name)
            if is_moved.any():
                moved.append(_at_new_place(rows.filter(is_moved), move))
                writer.replace(name, rows.filter(~is_moved))
        if moved:
            writer.put(pa.concat_tables(moved), lambda there, old: pa.concat_tables([old, there]))
            count += sum(map(len, moved))
        pending = [name for name in _old_parts(writer, move) if name not in looked_at]  # `put` may have replaced some
    return count
