"""store.json: the format version, and the recipe behind each feature set."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stores.errors import DamagedStore, InputError
from stores.files import atomic_path, exclusive, make_folder
from stores.keys import content_hash

FORMAT = 1
FILE = "store.json"
EMBEDDING = "siglip"  # the array set that every tag set is made from
DEFAULT_TAGS = "tags"
RUN_FOLDER = ".run"  # the current writer's scratch space
Recipe = dict[str, Any]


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


def register(root: Path, name: str, recipe: Recipe, computed_with: dict[str, str] | None = None) -> None:
    """Add a feature set, or confirm its recipe. The caller holds the store's lock."""
    manifest = read(root)
    before = json.dumps(manifest)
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


def create(root: Path) -> None:
    """Make an empty store, unless there is one."""
    if (root / FILE).exists():
        return
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give --store a folder.")
    make_folder(root)
    others = [name for name in os.listdir(root) if not name.startswith(".") and name not in ("tables", "lost+found")]
    if others and FILE not in others:
        raise InputError(f"{root} holds other files ({others[0]}) and no {FILE}. Give --store a new or empty folder.")
    with exclusive(root / ".lock"):
        if not (root / FILE).exists():
            _write(root, {"format": FORMAT, "feature_sets": {}})


@contextmanager
def writing(root: Path) -> Iterator[None]:
    """Be the store's one writer, and clear away what a killed one left."""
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
