"""Checking store.json against its spare copy and against the shards, and putting it right."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from stores import manifest
from stores.errors import DamagedStore
from stores.files import exclusive, names_in
from stores.sets import ArraySet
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
    shards = ArraySet(folder, (), "float16").shards if recipe["kind"] == "array" else []
    layouts = {(shard.layout.shape, shard.layout.dtype) for shard in shards}
    if len(layouts) != 1:
        return {}
    shape, dtype = layouts.pop()
    return {"shape": list(shape), "dtype": dtype} if shards[0].map()[np.arange(1)].sound().all() else {}
