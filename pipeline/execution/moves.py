"""Giving a crawl's rows their new place, when it was moved or is now named by a parent folder.

A folder or an archive has moved when nothing is left at its old place, and its pictures are at the new one under the
same names. Reposts are no move, so most of the pictures must be there, and hardly any may differ.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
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

MOST_COPIES = 20  # a content with more is a placeholder, which says nothing of a move
LEAST_FOUND = 0.5  # of the old place's pictures
LEAST_AGREEING = 0.9  # of the names that both places have
COMPARED = ["source", "path", "archive", "content_hash", "status", "url", "caption"]


class Move(NamedTuple):
    """A folder's or an archive's old and new full path."""

    old: str
    new: str
    source: str  # that holds the new one
    gone: str  # the widest folder around the old one, within its source, that has gone too


def adopt(writer: CatalogWriter, outer_sources: dict[str, str]) -> None:
    for name, part in list(writer.parts.items()):
        if part.source in outer_sources:
            writer.replace(name, history.under_source(writer.read(name), outer_sources[part.source]))


def follow(writer: CatalogWriter, parts: Iterable[str], run: str | None = None) -> int:
    """Look for old places of the pictures in these parts, or of one run's among them. Returns how many rows moved."""
    moves = _confirmed(writer, _candidates(writer, parts, run))
    count = 0
    looked_at: set[str] = set()
    while pending := [name for name in _parts_around(writer, moves) if name not in looked_at]:  # `put` adds parts
        moved = [catalog.SCHEMA.empty_table()]
        for name in next(writer.batches(pending)):
            looked_at.add(name)
            rows = writer.read(name)
            places = _places_of(rows, moves)
            if (is_moved := pc.is_valid(places)).true_count:
                moved.append(_at_new_places(rows.filter(is_moved), places.drop_null(), moves))
                writer.replace(name, rows.filter(pc.invert(is_moved)))
        # The rows at the new place count, and keep the old ones' runs and histories.
        writer.put(pa.concat_tables(moved), lambda there, old: pa.concat_tables([old, there]))
        count += sum(map(len, moved))
    return count


def _candidates(writer: CatalogWriter, parts: Iterable[str], run: str | None) -> dict[str, Move]:
    """By old place, the move that explains the most copies."""

    @functools.cache
    def is_empty(place: str) -> bool:
        with suppress(Pool5Error):  # such as a bucket that this machine cannot reach
            return presence.is_empty(place)
        return False

    votes = Counter[Move]()
    for batch in writer.batches(parts):
        for old, new in _copies(writer, pa.concat_tables(_sample(writer, name, run) for name in batch)):
            for old_place, new_place in _explanations(old, new):
                if is_empty(old_place) and not is_empty(new_place):
                    gone = old_place
                    while gone != old.source and os.path.dirname(gone) != "/" and is_empty(os.path.dirname(gone)):
                        gone = os.path.dirname(gone)
                    votes[Move(old_place, new_place, str(new.source), gone)] += 1
                    break
    return {move.old: move for move, _ in reversed(votes.most_common())}


def _sample(writer: CatalogWriter, part: str, run: str | None) -> pa.Table:
    """The first, the middle and the last picture of each folder or archive."""
    rows = writer.read(part, ["source", "path", "content_hash", "status", "run"])
    rows = rows.filter(pc.field("status") == catalog.STORED)
    rows = rows if run is None else rows.filter(pc.field("run") == run)
    starts = np.sort(np.unique(catalog.codes(_folders(rows["path"])), return_index=True)[1])
    stops = np.append(starts[1:], len(rows))[: len(starts)]
    return rows.take(np.unique([starts, (starts + stops) // 2, stops - 1]).astype(np.int64))


def _folders(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, "/?[^/]*$", "", max_replacements=1)


def _copies(writer: CatalogWriter, sample: pa.Table) -> Iterator[tuple[Match, Match]]:
    """Each other row that has a sampled row's content, with that row."""
    hashes = sample["content_hash"].unique()
    hits = writer.index.find(packed(hashes))
    counts = np.bincount(hits.queries, minlength=len(hashes))[hits.queries]
    hits = Hits(*(column[(counts > 1) & (counts <= MOST_COPIES)] for column in hits))
    sampled = set(catalog.full_paths(sample).to_pylist())
    for matches in writer.matches(hits, len(hashes)):
        yield from ((old, new) for new in matches if new.path in sampled for old in matches if old is not new)


def _explanations(old: Match, new: Match) -> Iterator[tuple[str, str]]:
    """The pairs of places that would explain two paths, from the widest, which is no wider than either's source."""
    old_parts, new_parts = old.path.split("/"), new.path.split("/")
    for depth in range(min(len(old_parts), len(new_parts)) - 1, 0, -1):
        old_place, new_place = "/".join(old_parts[:-depth]), "/".join(new_parts[:-depth])
        is_inside = old_place and holds(str(old.source), old_place) and holds(str(new.source), new_place)
        if is_inside and old_parts[-depth:] == new_parts[-depth:]:
            yield old_place, new_place


def _parts_around(writer: CatalogWriter, places: Collection[str]) -> list[str]:
    """The parts that may have rows under any of these places."""
    by_parent = defaultdict(list)
    for place in places:
        by_parent[os.path.dirname(place)].append(place)
    around = [some[0] if len(some) == 1 else parent for parent, some in by_parent.items()]
    return [name for name, part in writer.parts.items() if any(map(part.may_hold, around))]


def _places_of(rows: pa.Table, places: Collection[str]) -> pa.Array:
    """For each row, the one of these places that holds its file, or null."""

    def around(path: str) -> str | None:
        while path and path not in places:
            path = path.rpartition("/")[0]
        return path or None

    files = catalog.full_files(rows)
    holders = pc.if_else(pc.is_valid(rows["archive"]), files, _folders(files))
    return pa.array(map(around, holders.unique().to_pylist()), pa.string()).take(catalog.codes(holders))


def _at_new_places(rows: pa.Table, places: pa.Array, moves: dict[str, Move]) -> pa.Table:
    own = [moves[place] for place in places.to_pylist()]

    def moved(full_paths: pa.ChunkedArray) -> pa.Array:
        pairs = zip(own, full_paths.to_pylist(), strict=True)
        paths = [(move.new + path[len(move.old) :])[len(move.source.removesuffix("/")) + 1 :] for move, path in pairs]
        return pa.array(paths, pa.string())

    archives = pc.if_else(pc.is_valid(rows["archive"]), moved(catalog.full_files(rows)), rows["archive"])
    rows = catalog.with_column(rows, "path", moved(catalog.full_paths(rows)))
    rows = catalog.with_column(rows, "source", pa.array([move.source for move in own], pa.string()))
    return catalog.with_column(rows, "archive", archives)


def _confirmed(writer: CatalogWriter, moves: dict[str, Move]) -> dict[str, Move]:
    gone = {move.gone for move in moves.values()}
    pictures_gone, pictures, named_alike, agreeing = (Counter[str]() for _ in range(4))
    for batch in writer.batches(_parts_around(writer, gone)):
        rows = writer.table(COMPARED, batch).filter(pc.field("status") == catalog.STORED)
        pictures_gone.update(catalog.tally(_places_of(rows, gone)))
        places = _places_of(rows, moves)
        pictures.update(catalog.tally(places))
        rows = _at_new_places(rows.filter(pc.is_valid(places)), places.drop_null(), moves)
        rows = rows.append_column("place", places.drop_null())
        paths = catalog.full_paths(rows).combine_chunks()
        for parts in writer.batches(writer.parts_with(paths)):
            there = writer.table(COMPARED, parts)
            here = rows.take(pc.index_in(catalog.full_paths(there), paths))
            agrees = pc.equal(here["content_hash"], there["content_hash"])
            for name in "url", "caption":
                agrees = pc.and_(agrees, pc.equal(here[name], there[name]).fill_null(True))
            named_alike.update(catalog.tally(here["place"]))
            agreeing.update(catalog.tally(here["place"].filter(agrees)))

    sources = set(writer.sources)

    def is_likely(move: Move) -> bool:
        keeps_its_name = os.path.basename(move.old) == os.path.basename(move.new)
        is_whole_source = move.old in sources
        fewest = 1 if keeps_its_name or is_whole_source else 2  # one picture in a folder of another name is a repost
        return agreeing[move.old] >= max(
            fewest, LEAST_FOUND * pictures[move.old], LEAST_AGREEING * named_alike[move.old]
        )

    likely = list(filter(is_likely, moves.values()))
    found = Counter[str]()
    for move in likely:
        found[move.gone] += agreeing[move.old]
    return {move.old: move for move in likely if found[move.gone] >= LEAST_FOUND * pictures_gone[move.gone]}
