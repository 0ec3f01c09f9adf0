"""Updating the paths of catalog rows when their files have moved, or are now listed under a parent folder.

A place is a folder or an archive. It has moved when nothing is left there, and its pictures are at a new place under
the same names. Reposts are no move, so most of the pictures must be at the new place, and hardly any may differ.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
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

MAX_COPIES = 20  # a content with more is a placeholder, which says nothing of a move
MIN_FOUND_SHARE = 0.5  # of the old place's pictures
MIN_AGREEING_SHARE = 0.9  # of the names that both places have
COMPARED_COLUMNS = ["source", "path", "archive", "content_hash", "status", "url", "caption"]


class Move(NamedTuple):
    """The old and the new full path of a folder or an archive."""

    old: str
    new: str
    new_source: str
    emptied_folder: str  # the widest folder around `old`, within its source, that is empty or missing too


Moves = dict[str, Move]  # by old place


def move_to_outer_sources(writer: CatalogWriter, outer_sources: dict[str, str]) -> None:
    """Put the rows of each of these sources under the parent folder that is given for it."""
    for name, part in list(writer.parts.items()):
        if part.source in outer_sources:
            writer.replace(name, history.under_source(writer.read(name), outer_sources[part.source]))


def follow_moves(writer: CatalogWriter, parts: Iterable[str], run: str | None = None) -> int:
    """Find where the pictures in these catalog parts came from, and move the old rows. Returns how many rows moved.

    With `run`, only that run's pictures are looked at.
    """
    candidates = _propose_moves(writer, parts, run)
    moves = _confirm_moves(writer, candidates)
    return _apply_moves(writer, moves)


def _propose_moves(writer: CatalogWriter, parts: Iterable[str], run: str | None) -> Moves:
    """For each old place, the move that explains the most copies in a sample of the pictures."""
    is_empty = functools.cache(_is_empty)
    votes = Counter[Move]()
    for batch in writer.batches(parts):
        sample = pa.concat_tables(_sample(writer, part, run) for part in batch)
        for old, new in _copies(writer, sample):
            if move := _widest_move(old, new, is_empty):
                votes[move] += 1
    moves: Moves = {}
    for move, _ in votes.most_common():
        moves.setdefault(move.old, move)
    return moves


def _is_empty(place: str) -> bool:
    with suppress(Pool5Error):  # such as a bucket that this machine cannot reach
        return presence.is_empty(place)
    return False


def _sample(writer: CatalogWriter, part: str, run: str | None) -> pa.Table:
    """The first, the middle and the last picture of each folder or archive."""
    rows = writer.read(part, ["source", "path", "content_hash", "status", "run"])
    rows = rows.filter(pc.field("status") == catalog.STORED)
    if run is not None:
        rows = rows.filter(pc.field("run") == run)
    _, first_of_each = np.unique(catalog.codes(_parent_folders(rows["path"])), return_index=True)
    bounds = np.append(np.sort(first_of_each), len(rows))
    starts, stops = bounds[:-1], bounds[1:]
    middles = (starts + stops) // 2
    return rows.take(np.unique([starts, middles, stops - 1]).astype(np.int64))


def _copies(writer: CatalogWriter, sample: pa.Table) -> Iterator[tuple[Match, Match]]:
    """Pairs of (another row, a sampled row) that have the same content."""
    hashes = sample["content_hash"].unique()
    hits = writer.index.find(packed(hashes))
    rows_with_same_hash = np.bincount(hits.queries, minlength=len(hashes))[hits.queries]
    is_evidence = (rows_with_same_hash > 1) & (rows_with_same_hash <= MAX_COPIES)
    hits = Hits(*(column[is_evidence] for column in hits))
    sampled_paths = set(catalog.full_paths(sample).to_pylist())
    for matches in writer.matches(hits, len(hashes)):
        for new in matches:
            if new.path in sampled_paths:
                yield from ((old, new) for old in matches if old is not new)


def _widest_move(old: Match, new: Match, is_empty: Callable[[str], bool]) -> Move | None:
    """The move of the widest place that would turn the old path into the new one, and that the disk agrees with."""
    old_names = old.path.split("/")
    new_names = new.path.split("/")
    for depth in range(min(len(old_names), len(new_names)) - 1, 0, -1):
        if old_names[-depth:] != new_names[-depth:]:
            continue
        old_place = "/".join(old_names[:-depth])
        new_place = "/".join(new_names[:-depth])
        is_within_sources = old_place and holds(str(old.source), old_place) and holds(str(new.source), new_place)
        if is_within_sources and is_empty(old_place) and not is_empty(new_place):
            return Move(old_place, new_place, str(new.source), _widest_empty(old_place, str(old.source), is_empty))
    return None


def _widest_empty(place: str, source: str, is_empty: Callable[[str], bool]) -> str:
    while place != source:
        parent = os.path.dirname(place)
        if parent == "/" or not is_empty(parent):
            break
        place = parent
    return place


def _confirm_moves(writer: CatalogWriter, moves: Moves) -> Moves:
    """Keep the moves that hold up when all the old place's pictures are compared, and not only a sample."""
    emptied_folders = {move.emptied_folder for move in moves.values()}
    pictures_in_emptied = Counter[str]()  # by emptied folder. The other three are by old place.
    pictures = Counter[str]()
    same_name = Counter[str]()
    agreeing = Counter[str]()
    for batch in writer.batches(_parts_under(writer, emptied_folders)):
        rows = writer.table(COMPARED_COLUMNS, batch).filter(pc.field("status") == catalog.STORED)
        pictures_in_emptied.update(catalog.tally(_place_of_each(rows, emptied_folders)))
        places = _place_of_each(rows, moves)
        pictures.update(catalog.tally(places))
        for old_places, agrees in _compare_with_new_places(writer, rows, places, moves):
            same_name.update(catalog.tally(old_places))
            agreeing.update(catalog.tally(old_places.filter(agrees)))

    sources = set(writer.sources)

    def has_enough_agreeing(move: Move) -> bool:
        keeps_its_name = os.path.basename(move.old) == os.path.basename(move.new)
        is_whole_source = move.old in sources
        fewest = 1 if keeps_its_name or is_whole_source else 2  # one picture in a folder of another name is a repost
        needed = max(fewest, MIN_FOUND_SHARE * pictures[move.old], MIN_AGREEING_SHARE * same_name[move.old])
        return agreeing[move.old] >= needed

    likely = [move for move in moves.values() if has_enough_agreeing(move)]

    # If a whole tree was deleted and a few of its folders turn up again, those are reposts too.
    found_again = Counter[str]()
    for move in likely:
        found_again[move.emptied_folder] += agreeing[move.old]
    moved_folders = {
        name for name, count in found_again.items() if count >= MIN_FOUND_SHARE * pictures_in_emptied[name]
    }
    return {move.old: move for move in likely if move.emptied_folder in moved_folders}


def _compare_with_new_places(
    writer: CatalogWriter, rows: pa.Table, places: pa.Array, moves: Moves
) -> Iterator[tuple[pa.ChunkedArray, pa.ChunkedArray]]:
    """For the old rows whose name exists at the new place: their old place, and whether the row there agrees."""
    old_places = places.drop_null()
    expected = _with_new_paths(rows.filter(pc.is_valid(places)), old_places, moves)
    expected_paths = catalog.full_paths(expected).combine_chunks()
    for parts in writer.batches(writer.parts_with(expected_paths)):
        found = writer.table(COMPARED_COLUMNS, parts)
        positions = pc.index_in(catalog.full_paths(found), expected_paths)  # null for the parts' other rows
        counterparts = expected.take(positions)
        agrees = pc.equal(counterparts["content_hash"], found["content_hash"])
        for column in ("url", "caption"):
            agrees = pc.and_(agrees, pc.equal(counterparts[column], found[column]).fill_null(True))
        yield pc.take(old_places, positions), agrees


def _apply_moves(writer: CatalogWriter, moves: Moves) -> int:
    moved_count = 0
    done: set[str] = set()
    while True:
        remaining = [part for part in _parts_under(writer, moves) if part not in done]  # `put` adds parts
        if not remaining:
            return moved_count
        moved = [catalog.SCHEMA.empty_table()]
        for part in next(writer.batches(remaining)):
            done.add(part)
            rows = writer.read(part)
            places = _place_of_each(rows, moves)
            has_moved = pc.is_valid(places)
            if has_moved.true_count:
                moved.append(_with_new_paths(rows.filter(has_moved), places.drop_null(), moves))
                writer.replace(part, rows.filter(pc.invert(has_moved)))
        # The rows already at the new place come last, so they win. They take the old rows' runs and histories.
        writer.put(pa.concat_tables(moved), lambda at_new_place, old: pa.concat_tables([old, at_new_place]))
        moved_count += sum(map(len, moved))


def _parts_under(writer: CatalogWriter, places: Collection[str]) -> list[str]:
    """The catalog parts that may have rows under any of these places."""
    by_parent = defaultdict(list)
    for place in places:
        by_parent[os.path.dirname(place)].append(place)
    # Siblings are looked for together, through their parent.
    folders = [siblings[0] if len(siblings) == 1 else parent for parent, siblings in by_parent.items()]
    return [name for name, part in writer.parts.items() if any(map(part.may_hold, folders))]


def _place_of_each(rows: pa.Table, places: Collection[str]) -> pa.Array:
    """For each row, the one of these places that holds its file, or null."""

    def place_around(path: str) -> str | None:
        while path and path not in places:
            path = path.rpartition("/")[0]
        return path or None

    files = catalog.full_files(rows)
    containers = pc.if_else(pc.is_valid(rows["archive"]), files, _parent_folders(files))
    place_of_container = pa.array(map(place_around, containers.unique().to_pylist()), pa.string())
    return place_of_container.take(catalog.codes(containers))


def _parent_folders(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, "/?[^/]*$", "", max_replacements=1)


def _with_new_paths(rows: pa.Table, old_places: pa.Array, moves: Moves) -> pa.Table:
    """The rows as they are after the moves. `old_places` has the place of each."""
    move_of_row = [moves[place] for place in old_places.to_pylist()]

    def relative_to_new_source(old_full_paths: pa.ChunkedArray) -> pa.Array:
        paths = []
        for move, old_path in zip(move_of_row, old_full_paths.to_pylist(), strict=True):
            new_path = move.new + old_path[len(move.old) :]
            paths.append(new_path[len(move.new_source.removesuffix("/")) + 1 :])
        return pa.array(paths, pa.string())

    new_files = relative_to_new_source(catalog.full_files(rows))
    new_paths = relative_to_new_source(catalog.full_paths(rows))
    rows = catalog.with_column(rows, "archive", pc.if_else(pc.is_valid(rows["archive"]), new_files, rows["archive"]))
    rows = catalog.with_column(rows, "path", new_paths)
    return catalog.with_column(rows, "source", pa.array([move.new_source for move in move_of_row], pa.string()))
