"""Checks store.json against its spare copy and against the shards, and corrects it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stores import manifest
from stores.errors import DamagedStore
from stores.files import exclusive
from stores.shard_folder import ShardFolder
from stores.shards import ArrayShard
from stores.upkeep import aside, recipes


def check(root: Path, repair: bool) -> list[str]:
    """The problems that were repaired. Any that remains is raised, as every other check needs store.json."""
    path = root / manifest.FILE
    problems, corrected = _examine(root)
    if problems and not repair:
        raise DamagedStore(f"{path}: {problems[0]}. Run `pool5 verify --repair`, which corrects it.")
    if problems:
        with exclusive(root / ".lock"):
            problems, corrected = _examine(root)  # another command may have written since
            if problems and path.exists():
                aside.keep_copy(root, path)
            manifest.write(root, corrected)
    recipes.require_listed(root)
    return [f"{path}: {problem}" for problem in problems]


def _examine(root: Path) -> tuple[list[str], dict[str, Any]]:
    """What is wrong, and what the file should say."""
    spare = manifest.read_spare(root) or {}
    try:
        found = manifest.parse(root / manifest.FILE) if spare else manifest.read(root)
    except FileNotFoundError:
        return ["missing"], spare
    except ValueError as error:
        return [f"damaged ({error})"], spare
    sets = found["feature_sets"]
    spare_sets = spare.get("feature_sets", {})
    if lost := [name for name in recipes.unlisted_sets(root, sets) if name in spare_sets]:
        return [f"it has lost the feature set {lost[0]}"], spare
    problems = []
    for name, entry in sets.items():
        recipe = entry["recipe"]
        right = spare_sets[name]["recipe"] if name in spare_sets else _as_the_shards_have_it(root / name, recipe)
        for field in manifest.differences(right, recipe):
            problems.append(f"{name} has {field} = {recipe.get(field)!r}, and was made with {right.get(field)!r}")
        entry["recipe"] = right
    return problems, found


def _as_the_shards_have_it(folder: Path, recipe: manifest.Recipe) -> manifest.Recipe:
    """The recipe with the shape and the dtype of its set's shards, if they all agree."""
    if recipe["kind"] != "array":
        return recipe
    examples = {}
    for name in ShardFolder(folder, ArrayShard).names():
        with suppress(DamagedStore, FileNotFoundError):
            shard = ArrayShard(folder / name)
            examples[shard.layout.shape, shard.layout.dtype] = shard
    if len(examples) == 1:
        (shard,) = examples.values()
        with suppress(DamagedStore, FileNotFoundError):
            shard.take(np.arange(1))  # the row's checksum shows that the header is right
            return recipe | {"shape": list(shard.layout.shape), "dtype": shard.layout.dtype}
    return recipe
