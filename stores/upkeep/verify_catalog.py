"""Checking the catalog's files, and restoring what can be had of the damaged ones."""

from collections.abc import Iterator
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
        return _check_unlisted(root, repair), repair
    damaged, strays = listed.retrying(lambda now: (_damaged_parts(now), _strays(now)))
    problems = [f"{path}: no part of the catalog, though other programs would read it as one" for path in strays]
    lost = {}
    for part in damaged:
        path, spare = (folder / part.name for folder in parts.folders(root))
        fault = "damaged" if path.exists() else "missing"
        if copy := next((file for file in (spare, *strays) if _is_copy_of(part, file)), None):
            problems.append(f"{path}: {fault}; {'its spare copy' if copy == spare else copy.name} is whole")
        else:
            lost[part.name] = _salvage(path) or _salvage(spare)
            problems.append(f"{path}: {fault}; {sum(map(len, lost[part.name])):,} of its rows are readable")
        if repair and path.exists():
            aside.keep_copy(root, path)
        if repair and copy:
            copy_file(copy, path)
    if repair:
        _mend(root, lost)
        for path in strays:
            aside.move(root, path)
    return problems, repair or not damaged


def _damaged_parts(now: Catalog) -> list[Part]:
    def is_whole(part: Part) -> bool:
        try:
            return len(now.read(part.name)) == part.rows
        except DamagedStore:
            return False

    return [part for part in now.parts.values() if not is_whole(part)]


def _strays(now: Catalog) -> list[Path]:
    """Files that are not on the list. While a writer is at work, or was killed, those named as parts are its own."""
    is_changing = (now.folder / parts.PENDING).exists()
    found = sorted(filter(Path.is_file, now.folder.rglob("[!._]*")))
    own = {*now.parts, *format1.part_names(now.folder)} if not (now.folder / parts.LIST).exists() else {*now.parts}
    is_changing |= (now.folder / parts.PENDING).exists() or not now.is_current()
    own.update(parts.on_disk(now.folder) if is_changing else ())
    return [path for path in found if str(path.relative_to(now.folder)) not in own and path.exists()]


def _is_copy_of(part: Part, path: Path) -> bool:
    with suppress(DamagedStore, FileNotFoundError):
        if path.stat().st_size == part.size:
            return parts.summarise(part.name, parquet.read(path, catalog.SCHEMA.names), part.size) == part
    return False


def _salvage(path: Path) -> list[pa.Table]:
    """The readable row groups of a part of either format."""
    groups = parquet.salvage(path) if path.exists() else []
    if old := [group for group in groups if group.schema.names == format1.COLUMNS]:
        return [format1.upgraded(pa.concat_tables(old), path)]
    return [group for group in groups if group.schema == catalog.SCHEMA]


def _mend(root: Path, salvaged: dict[str, list[pa.Table]]) -> None:
    """Put the readable rows in place of each of these parts, and give every part a spare copy."""
    writer = CatalogWriter(root)
    sources = {writer.parts[name].source for name in salvaged}
    for name, groups in salvaged.items():
        writer.replace(name, pa.concat_tables([catalog.SCHEMA.empty_table(), *groups]))
    _read_archives_again(writer, [name for name, part in writer.parts.items() if part.source in sources])
    writer.commit()
    for part in writer.parts.values():
        path, spare = (folder / part.name for folder in parts.folders(root))
        if not spare.exists() or spare.read_bytes() != path.read_bytes():
            copy_file(path, spare)


def _read_archives_again(writer: CatalogWriter, names: list[str]) -> None:
    """An archive may have lost the rows of some members, so it must not pass for finished."""
    for name in names:
        rows = writer.read(name)
        members = pc.and_not(pc.is_valid(rows["archive"]), catalog.has_reason(rows, catalog.DROPPED))
        if pc.any(members).as_py():
            writer.replace(name, catalog.with_values(rows, members, retry=True))


def _check_unlisted(root: Path, repair: bool) -> list[str]:
    """For a catalog with no readable list of parts, as in format 1: all the parts that are there make a new one."""
    folder, spares = parts.folders(root)
    names = sorted({*parts.on_disk(folder), *parts.on_disk(spares)}, key=parts.number_of)
    others = sorted(set(filter(Path.is_file, folder.rglob("[!._]*"))) - {folder / name for name in names})
    problems = [] if format1.part_names(folder) else [f"{folder}: it, or its list of parts, is missing or damaged"]
    damaged: list[Path] = []
    is_complete = bool(names)

    def readable_rows() -> Iterator[pa.Table]:
        nonlocal is_complete
        for path in [folder / name for name in names] or others:  # the only part may have been renamed
            whole = [file for file in (path, spares / path.relative_to(folder)) if _is_readable(file)]
            groups = _salvage(whole[0]) if whole else _salvage(path) or _salvage(spares / path.relative_to(folder))
            if path not in whole:
                outcome = "its spare copy is whole" if whole else f"{sum(map(len, groups)):,} of its rows are readable"
                problems.append(f"{path}: {'damaged' if path.exists() else 'missing'}; {outcome}")
                damaged.extend([path] if path.exists() else [])
            is_complete &= bool(whole)
            yield pa.concat_tables([catalog.SCHEMA.empty_table(), *groups])

    writer = CatalogWriter(root, afresh=True) if repair else None
    for rows in readable_rows():
        if writer:
            writer.put(rows)
    if writer:
        _read_archives_again(writer, [] if is_complete else list(writer.parts))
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
