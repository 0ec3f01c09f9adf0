"""Checking store.json against its spare copy and against the shards, and putting it right."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stores import manifest
from stores.errors import DamagedStore
from stores.files import exclusive, names_in
from stores.shard_folder import ShardFolder
from stores.shards import ArrayShard
from stores.store import FeatureStore
from stores.upkeep import aside

_SHARD = re.compile(r"[0-9a-f]{32}\.(h5|parquet)")


def is_dead_link(folder: Path) -> bool:
    return folder.is_symlink() and not folder.exists()


def _unlisted(root: Path, sets: dict[str, Any]) -> list[str]:
    """Folders of shards that are not among `sets`."""
    others = [name for name in names_in(root, "") if name not in sets and name != "lost+found"]
    return [name for name in others if (root / name).is_dir() and names_in(root / name, _SHARD)]


def require_listed(root: Path) -> None:
    """Refuse a store with a folder of shards that store.json lacks, as nothing would check or erase those."""
    for name in _unlisted(root, manifest.recipes(root)):
        if name in manifest.recipes(root):  # a running `extract` has just added it
            continue
        if name in (manifest.spare(root) or {}).get("feature_sets", {}):
            raise manifest.beyond_use(root, f"has lost the feature set {name}")
        raise DamagedStore(
            f"{root / name} holds shards, and {manifest.FILE} has no such feature set. Move the folder out of the "
            f"store, or correct {root / manifest.FILE}."
        )


def require_every_shard(store: FeatureStore) -> None:
    """Refuse a store that could hold a row where it cannot be seen."""
    require_listed(store.root)
    for name in store.recipes:
        if damage := store.feature_set(name).damage:
            raise damage[0]


def absent_sets(store: FeatureStore, promised: set[str]) -> list[Path]:
    """The folders that should hold something and have no shards at all, as when their disk is not mounted."""
    empty = [name for name in store.recipes if not len(store.feature_set(name))]
    return [store.root / name for name in empty if name in promised or is_dead_link(store.root / name)]


def check(root: Path, repair: bool) -> list[str]:
    """What is wrong with store.json. What cannot be put right is raised, as no other check can do without it."""
    problems, right = _examine(root)
    if problems and not repair:
        raise DamagedStore(f"{root / manifest.FILE}: {problems[0]}. Run `pool5 verify --repair`, which corrects it.")
    if problems:
        with exclusive(root / ".lock"):
            problems, right = _examine(root)  # another command may have written since
            if problems and (root / manifest.FILE).exists():
                aside.keep_copy(root, root / manifest.FILE)
            manifest.write(root, right)
    require_listed(root)
    return [f"{root / manifest.FILE}: {problem}" for problem in problems]


def _examine(root: Path) -> tuple[list[str], dict[str, Any]]:
    """What is wrong, and what the file should say."""
    spare = manifest.spare(root)
    try:
        found = manifest.parse(root / manifest.FILE) if spare else manifest.read(root)
    except (FileNotFoundError, ValueError) as error:
        return [f"damaged ({error})" if isinstance(error, ValueError) else "missing"], spare or {}
    sets, spare_sets = found["feature_sets"], spare["feature_sets"] if spare else {}
    if lacking := [name for name in _unlisted(root, sets) if name in spare_sets]:
        return [f"it has lost the feature set {lacking[0]}"], spare or found
    problems = []
    for name, entry in sets.items():
        recipe = entry["recipe"]
        right = spare_sets[name]["recipe"] if name in spare_sets else recipe | _layout(root / name, recipe)
        for field in right | recipe:
            if recipe.get(field) != right.get(field):
                problems.append(f"{name} has {field} = {recipe.get(field)!r}, and was made with {right.get(field)!r}")
        entry["recipe"] = right
    return problems, found


def _layout(folder: Path, recipe: manifest.Recipe) -> manifest.Recipe:
    """The shape and dtype of an array set's shards, if they all agree."""
    examples = {}
    for name in ShardFolder(folder, ArrayShard).names() if recipe["kind"] == "array" else []:
        with suppress(DamagedStore, FileNotFoundError):
            shard = ArrayShard(folder / name)
            examples[shard.layout.shape, shard.layout.dtype] = shard
    if len(examples) == 1:
        (shape, dtype), shard = examples.popitem()
        with suppress(DamagedStore, FileNotFoundError):
            shard.take(np.arange(1))  # its checksum shows that the header is right
            return {"shape": list(shape), "dtype": dtype}
    return {}
