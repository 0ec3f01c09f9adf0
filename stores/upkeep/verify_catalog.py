"""Checks the catalog's files, and restores as much as can be read of the damaged ones."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stores import catalog, parquet
from stores.catalog import format1, parts
from stores.catalog.parts import Part
from stores.catalog.reader import Catalog
from stores.catalog.writer import CatalogWriter
from stores.errors import DamagedStore
from stores.files import copy_file
from stores.upkeep import aside


def check(root: Path, repair: bool) -> tuple[list[str], bool]:
    """What is wrong, and whether the catalog can be read now. For `repair`, the caller holds the store's lock."""
    try:
        listed = Catalog(root)
    except DamagedStore:
        return _check_without_list(root, repair), repair
    damaged, strays = listed.retrying(lambda snapshot: (_damaged_parts(snapshot), _stray_files(snapshot)))
    problems = [f"{path}: no part of the catalog, though other programs would read it as one" for path in strays]
    salvaged = {}
    for part in damaged:
        path, spare = parts.copies(root, part.name)
        copy = next((file for file in (spare, *strays) if _is_copy_of(part, file)), None)
        if copy:
            outcome = "its spare copy is whole" if copy == spare else f"{copy.name} is whole"
        else:
            salvaged[part.name] = _salvage(path, spare)
            outcome = f"{len(salvaged[part.name]):,} of its rows are readable"
        problems.append(_problem(path, outcome))
        if repair and path.exists():
            aside.keep_copy(root, path)
        if repair and copy:
            copy_file(copy, path)
    if repair:
        _replace_by_salvaged(root, salvaged)
        for path in strays:
            aside.move(root, path)
    return problems, repair or not damaged


def _problem(path: Path, outcome: str) -> str:
    fault = "damaged" if path.exists() else "missing"
    return f"{path}: {fault}; {outcome}"


def _damaged_parts(snapshot: Catalog) -> list[Part]:
    def is_whole(part: Part) -> bool:
        try:
            return len(snapshot.read(part.name)) == part.rows
        except DamagedStore:
            return False

    return [part for part in snapshot.parts.values() if not is_whole(part)]


def _visible_files(folder: Path) -> list[Path]:
    """The files that pandas would read as parts."""
    return sorted(path for path in folder.rglob("[!._]*") if path.is_file())


def _stray_files(snapshot: Catalog) -> list[Path]:
    """Files that are not on the list. While a writer is at work, or was killed, those named as parts are its own."""
    folder = snapshot.folder
    was_changing = (folder / parts.PENDING).exists()
    found = _visible_files(folder)
    expected = set(snapshot.parts)
    if not (folder / parts.LIST).exists():
        expected.update(format1.part_names(folder))
    if was_changing or (folder / parts.PENDING).exists() or not snapshot.is_current():
        expected.update(parts.on_disk(folder))
    return [path for path in found if str(path.relative_to(folder)) not in expected and path.exists()]


def _is_copy_of(part: Part, path: Path) -> bool:
    with suppress(DamagedStore, FileNotFoundError):
        if path.stat().st_size == part.size:
            return parts.summarise(part.name, parquet.read(path, catalog.SCHEMA.names), part.size) == part
    return False


def _salvage(*copies: Path) -> pa.Table:
    """The readable rows of a part of either format, from the first of its copies that has a readable row group."""
    for path in copies:
        groups = parquet.salvage(path) if path.exists() else []
        if of_format_1 := [group for group in groups if group.schema.names == format1.COLUMNS]:
            return format1.upgraded(pa.concat_tables(of_format_1), path)
        if of_format_2 := [group for group in groups if group.schema == catalog.SCHEMA]:
            return pa.concat_tables(of_format_2)
    return catalog.SCHEMA.empty_table()


def _replace_by_salvaged(root: Path, salvaged: dict[str, pa.Table]) -> None:
    """Put the readable rows in place of each of these parts, and give every part a spare copy."""
    writer = CatalogWriter(root)
    sources = {writer.parts[name].source for name in salvaged}
    for name, rows in salvaged.items():
        writer.replace(name, rows)
    _mark_archives_for_retry(writer, [name for name, part in writer.parts.items() if part.source in sources])
    writer.commit()
    for name in writer.parts:
        path, spare = parts.copies(root, name)
        if not spare.exists() or spare.read_bytes() != path.read_bytes():
            copy_file(path, spare)


def _mark_archives_for_retry(writer: CatalogWriter, names: list[str]) -> None:
    """An archive in these parts may have lost the rows of some members, so the next run must read it again."""
    for name in names:
        rows = writer.read(name)
        members = pc.and_not(pc.is_valid(rows["archive"]), catalog.has_reason(rows, catalog.DROPPED))
        if pc.any(members).as_py():
            writer.replace(name, catalog.with_values(rows, members, retry=True))


def _check_without_list(root: Path, repair: bool) -> list[str]:
    """Check a catalog with no readable list of parts, as in format 1. Repair makes a new one of the parts on disk."""
    folder, spares = parts.folders(root)
    names = sorted({*parts.on_disk(folder), *parts.on_disk(spares)}, key=parts.number_of)
    paths = [folder / name for name in names]
    others = sorted(set(_visible_files(folder)).difference(paths))
    problems = [] if format1.part_names(folder) else [f"{folder}: it, or its list of parts, is missing or damaged"]
    damaged = []
    has_all_rows = bool(names)
    writer = CatalogWriter(root, afresh=True) if repair else None
    for path in paths or others:  # the only part may have been renamed
        spare = spares / path.relative_to(folder)
        whole = [file for file in (path, spare) if _is_readable(file)]
        rows = _salvage(whole[0]) if whole else _salvage(path, spare)
        has_all_rows &= bool(whole)
        if path not in whole:
            outcome = "its spare copy is whole" if whole else f"{len(rows):,} of its rows are readable"
            problems.append(_problem(path, outcome))
            if path.exists():
                damaged.append(path)
        if writer:
            writer.put(rows)
    if writer:
        if not has_all_rows:
            _mark_archives_for_retry(writer, list(writer.parts))
        for path in damaged:
            aside.keep_copy(root, path)
        writer.commit()
        for path in others:
            aside.move(root, path)
    return problems


def _is_readable(path: Path) -> bool:
    with suppress(DamagedStore, FileNotFoundError):
        return parquet.read(path).schema.names in (catalog.SCHEMA.names, format1.COLUMNS)
    return False
