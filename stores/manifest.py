"""store.json: the format version, and the recipe behind each feature set."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stores import catalog
from stores.errors import DamagedStore, InputError
from stores.files import StrPath, atomic_path, exclusive, make_folder, names_in
from stores.keys import content_hash

FORMAT = 1
FILE = "store.json"
EMBEDDING = "siglip"  # the array set that every tag set is made from
DEFAULT_TAGS = "tags"
RUN_FOLDER = ".run"  # the current writer's scratch space
_NO_OBSTACLE = ("lost+found", "catalog")  # a volume's root has one, and a killed `create` leaves the other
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
        manifest = json.loads((root / FILE).read_bytes())
        version = manifest["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no store at {root}. Make one with `pool5 extract --images DIR`, or name another with --store."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedStore(f"{root / FILE} is damaged ({error!r}). Restore it from a copy of the store.") from None
    if version != FORMAT:
        raise InputError(f"{root} has store format {version}, and this pool5 reads format {FORMAT}. Upgrade pool5.")
    return manifest


def _write(root: Path, manifest: dict[str, Any]) -> None:
    with atomic_path(root / FILE) as temporary:
        temporary.write_text(json.dumps(manifest, indent=2) + "\n")


def recipes(root: Path) -> dict[str, Recipe]:
    return {name: entry["recipe"] for name, entry in read(root)["feature_sets"].items()}


def check_recipe(name: str, stored: Recipe, asked: Recipe) -> None:
    """Refuse a recipe that differs from the stored one in any field that it gives."""
    for field, value in asked.items():
        if stored.get(field) != value:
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
        if computed_with and computed_with not in entry["computed_with"]:
            entry["computed_with"].append(computed_with)
    if json.dumps(manifest) != before:
        _write(root, manifest)


def unregister(root: Path, name: str) -> None:
    manifest = read(root)
    if manifest["feature_sets"].pop(name, None):
        _write(root, manifest)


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
    others = [name for name in os.listdir(root) if not name.startswith(".") and name not in _NO_OBSTACLE]
    others += ["catalog"] * (names_in(root / "catalog", "") not in ([], ["0000000001.parquet"]))
    if others and FILE not in others:
        raise InputError(f"{root} holds other files ({others[0]}) and no {FILE}. Give --store a new or empty folder.")
    with exclusive(root / ".lock"):
        if not (root / FILE).exists():
            catalog.append(root, catalog.SCHEMA.empty_table())  # so that no catalog at all always means damage
            _write(root, {"format": FORMAT, "feature_sets": {}})


@contextmanager
def writing(store: StrPath) -> Iterator[None]:
    """Be the store's one writer, and clear away what a killed one left."""
    root = locate(store)
    names = [*recipes(root), "catalog", "vocabularies", "."]
    with exclusive(root / ".lock"):
        shutil.rmtree(root / RUN_FOLDER, ignore_errors=True)
        for name in names:
            for leftover in (root / name).glob(".*.tmp"):
                leftover.unlink(missing_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(root / RUN_FOLDER, ignore_errors=True)
