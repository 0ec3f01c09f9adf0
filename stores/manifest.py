"""Reads and writes store.json (the format version and each feature set's recipe), and makes and locks a store."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stores import index, journal, parquet
from stores.catalog import parts
from stores.catalog.writer import CatalogWriter
from stores.errors import Busy, DamagedStore, InputError
from stores.files import SPARES, TEMPORARY, StrPath, atomic_path, clear_temporaries, exclusive, make_folder, names_in
from stores.keys import content_hash
from stores.sets import open_set

FORMAT = 2
FILE = "store.json"
EMBEDDING = "siglip"  # the array set that every tag set is made from
DEFAULT_TAGS = "tags"
RUN_FOLDER = journal.RUN_FOLDER
_ALLOWED_IN_NEW_STORE = ("lost+found", "catalog")  # a volume's root has the first; a killed `create` leaves the other
Recipe = dict[str, Any]


def locate(store: StrPath) -> Path:
    """The folder that a user means by `--store`."""
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(store)):
        raise InputError(
            f"A store is a folder on a local or mounted disk, so {store} cannot be one. Copy it there after."
        )
    return Path(store).expanduser().absolute()


def read(root: Path) -> dict[str, Any]:
    try:
        return parse(root / FILE)
    except (FileNotFoundError, NotADirectoryError):
        if root.is_dir() and _was_a_store(root):
            raise damage_error(root, "is missing") from None
        raise InputError(
            f"There is no store at {root}. Make one with `pool5 extract --images DIR`, or name another with --store."
        ) from None
    except ValueError as error:
        raise damage_error(root, f"is damaged ({error})") from None


def parse(path: Path) -> dict[str, Any]:
    """Raises ValueError, naming the field, for anything but a well-formed file."""
    manifest = json.loads(path.read_bytes())
    version = _field(manifest, "format", int, "it")
    if version > FORMAT:
        raise InputError(
            f"{path.parent} has store format {version}, and this pool5 reads format {FORMAT}. Upgrade pool5."
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
    for name, entry in _field(manifest, "feature_sets", dict, "it").items():
        _field(entry, "computed_with", list, name)
        _validate_recipe(name, _field(entry, "recipe", dict, name))
    return manifest


def _validate_recipe(name: str, recipe: Recipe) -> None:
    kind = _field(recipe, "kind", str, name)
    if kind == "tags":
        _field(recipe, "vocabulary_hash", str, name)
        return
    if kind != "array":
        raise ValueError(f"{name} has the unknown kind {kind!r}")
    dtype = _field(recipe, "dtype", str, name)
    if dtype not in ("float16", "uint8"):
        raise ValueError(f"{name} has the unknown dtype {dtype!r}")
    shape = _field(recipe, "shape", list, name)
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise ValueError(f"{name} has the impossible shape {shape}")


def _field(fields: object, name: str, kind: type, owner: str) -> Any:
    """The value of a field, which must be of this type. `owner` is for the message."""
    if not isinstance(fields, dict) or not isinstance(fields.get(name), kind):
        raise ValueError(f'{owner} has no valid "{name}"')
    return fields[name]


def read_spare(root: Path) -> dict[str, Any] | None:
    """The spare copy of store.json, or None if it is unusable. Stores of release 0.1.0 have none."""
    try:
        return parse(root / SPARES / FILE)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def damage_error(root: Path, fault: str) -> DamagedStore:
    """The error for a store.json that is missing or wrong."""
    if read_spare(root):
        return DamagedStore(f"{root / FILE} {fault}. Run `pool5 verify --repair`, which restores it.")
    return DamagedStore(
        f"{root / FILE} {fault}. Correct it, or restore it from a copy of the store. If you have no copy, extract one "
        f"picture into a new --store with the same --features and --dtype, and take that store's {FILE}."
    )


def _was_a_store(root: Path) -> bool:
    """Whether a folder has more of a store in it than a killed `create` leaves."""
    folder = root / parts.FOLDER
    names = parts.on_disk(folder) if folder.is_dir() else []
    has_rows = any(parquet.may_have_rows(folder / name) for name in names)
    return has_rows or read_spare(root) is not None


def write(root: Path, manifest: dict[str, Any]) -> None:
    folders = [root / SPARES, root] if manifest["feature_sets"] else [root]  # an empty store needs no spare
    for folder in folders:
        with atomic_path(folder / FILE) as temporary:
            temporary.write_text(json.dumps(manifest, indent=2) + "\n")


def recipes(root: Path) -> dict[str, Recipe]:
    return {name: entry["recipe"] for name, entry in read(root)["feature_sets"].items()}


def differences(one: Recipe, other: Recipe) -> list[str]:
    """The fields in which two recipes differ."""
    return [field for field in one | other if one.get(field) != other.get(field)]


def check_recipe(name: str, stored: Recipe, asked: Recipe) -> None:
    """Refuse a recipe that differs from the stored one in any field that it gives."""
    for field, value in asked.items():
        if field != "origin" and stored.get(field) != value:  # a model's files may move
            raise InputError(
                f"The store's {name} was made with {field} = {stored.get(field)!r}, and this run has {value!r}. "
                "Features of two recipes cannot be mixed: use the same settings and weights, or another --store."
            )


def register(root: Path, name: str, recipe: Recipe) -> None:
    register_all(root, {name: recipe})


def register_all(root: Path, sets: dict[str, Recipe], computed_with: dict[str, str] | None = None) -> None:
    """Add feature sets, all or none, or confirm their recipes. The caller holds the store's lock."""
    manifest = read(root)
    before = json.dumps(manifest)
    for name, recipe in sets.items():
        entry = manifest["feature_sets"].setdefault(name, {"recipe": recipe, "computed_with": []})
        check_recipe(name, entry["recipe"], recipe)
        if "origin" in recipe:
            entry["recipe"]["origin"] = recipe["origin"]
        if computed_with and computed_with not in entry["computed_with"]:
            entry["computed_with"].append(computed_with)
    if json.dumps(manifest) != before:
        write(root, manifest)


def metadata_names(root: Path) -> list[str]:
    """The names that any run has given to `--metadata`."""
    return read(root).get("metadata", [])


def add_metadata_names(root: Path, names: list[str]) -> list[str]:
    """Record these `--metadata` names, so that later runs keep those fields too. Return all the names."""
    manifest = read(root)
    before = manifest.get("metadata", [])
    after = list(dict.fromkeys([*before, *names]))
    if after != before:
        write(root, manifest | {"metadata": after})
    return after


def vocabulary_path(root: Path, name: str) -> Path:
    return root / "vocabularies" / f"{name}.safetensors"


def has_vocabulary(root: Path, name: str, recipe: Recipe) -> bool:
    """Whether the store still holds the very file that a tag set was made with."""
    path = vocabulary_path(root, name)
    return path.exists() and content_hash(path.read_bytes()) == recipe["vocabulary_hash"]


def create(store: StrPath) -> None:
    """Make an empty store, unless there is one."""
    root = locate(store)
    if (root / FILE).exists():
        return
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give --store a folder.")
    make_folder(root)
    if _was_a_store(root):
        read(root)  # raises the error that says how to get store.json back
    _refuse_other_files(root)
    with exclusive(root / ".lock"):
        if not (root / FILE).exists():
            CatalogWriter(root, afresh=True).commit()  # an empty catalog, so that a missing one always means damage
            write(root, {"format": FORMAT, "feature_sets": {}})


def _refuse_other_files(root: Path) -> None:
    """A new store must not be made among a user's own files."""
    others = [name for name in os.listdir(root) if not name.startswith(".") and name not in _ALLOWED_IN_NEW_STORE]
    catalog_files = set(names_in(root / parts.FOLDER, ""))
    if catalog_files - {parts.LIST, *parts.on_disk(root / parts.FOLDER)}:
        others.append(parts.FOLDER)
    if others and FILE not in others:  # or else another command has just made the store
        raise InputError(f"{root} holds other files ({others[0]}) and no {FILE}. Give --store a new or empty folder.")


@contextmanager
def locked(store: StrPath) -> Iterator[None]:
    """Hold the store's lock, as its only writer. First delete the temporary files that a killed writer left."""
    root = locate(store)
    folders = [root / name for name in (*recipes(root), parts.FOLDER, "vocabularies", ".")]
    folders += [path for path in root.glob(".*") if path.is_dir()]
    for tree in (index.FOLDER, SPARES):
        folders += [Path(folder) for folder, _, _ in os.walk(root / tree)]
    with exclusive(root / ".lock"):
        journal.end_run(root, finished=False)
        for folder in folders:
            clear_temporaries(folder)
        if any((root / "tables").glob(TEMPORARY)):
            with suppress(Busy), exclusive(root / "tables" / ".lock"):  # if it is busy, they are a running import's
                clear_temporaries(root / "tables")
        try:
            yield
        except BaseException:
            journal.end_run(root, finished=False)
            raise
        journal.end_run(root, finished=True)


@contextmanager
def writing(store: StrPath) -> Iterator[None]:
    """Hold the store's lock, migrate it to today's format, and bring its indexes up to date before and after."""
    root = locate(store)
    with locked(root):
        migrate(root)
        save_indexes(root)
        yield
        save_indexes(root)


def migrate(root: Path) -> None:
    """Bring a format 1 store to format 2, and finish what a killed writer began. No shard is read but for its keys."""
    set_format_number(root)
    CatalogWriter(root).commit()


def set_format_number(root: Path) -> None:
    """Call this before any other change, so that an earlier release refuses the store and does not misread it."""
    manifest = read(root)
    if manifest["format"] != FORMAT:
        make_folder(root / journal.FOLDER)  # format 1 kept no record of its interrupted runs
        write(root, manifest | {"format": FORMAT})


def save_indexes(root: Path) -> None:
    for name, recipe in recipes(root).items():
        open_set(root / name, recipe).save_index()
