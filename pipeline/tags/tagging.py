"""Keeping a store's tag sets in step with its embeddings."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from pipeline.tags import vocabulary
from pipeline.tags.vocabulary import Vocabulary
from stores import FeatureStore, hub, manifest
from stores.errors import DamagedStore
from stores.files import atomic_path
from stores.keys import Hashes, content_hash
from stores.tags import write_tags
from stores.upkeep.compact import MERGED_TAG_ROWS

Vocabularies = dict[str, Vocabulary]  # by the name of their tag set


def _keep_vocabulary(root: Path, name: str, file: bytes, **more_recipe: str) -> manifest.Recipe:
    recipe = {"kind": "tags", "weights": hub.SIGLIP, "vocabulary_hash": content_hash(file), **more_recipe}
    with atomic_path(manifest.vocabulary_path(root, name)) as temporary:
        temporary.write_bytes(file)
    return recipe


def add_set(root: Path, name: str, vocabulary_file: bytes, **more_recipe: str) -> None:
    """Give the store a tag set and its own copy of the vocabulary. The caller holds the store's lock.

    A set of that name gets the new recipe in one step, so it must hold no tags from another vocabulary.
    """
    recipe = _keep_vocabulary(root, name, vocabulary_file, **more_recipe)
    contents = manifest.read(root)
    contents["feature_sets"].setdefault(name, {"computed_with": []})["recipe"] = recipe
    manifest.write(root, contents)


def with_default_tags(root: Path, recipes: dict[str, manifest.Recipe]) -> dict[str, manifest.Recipe]:
    """The recipes to register: embeddings bring the default tag set with them."""
    name = manifest.DEFAULT_TAGS
    if manifest.EMBEDDING not in recipes or name in manifest.recipes(root):
        return recipes
    return {**recipes, name: _keep_vocabulary(root, name, vocabulary.DEFAULT.read_bytes())}


def _load(root: Path, name: str, recipe: manifest.Recipe) -> Vocabulary:
    path = manifest.vocabulary_path(root, name)
    if not manifest.has_vocabulary(root, name, recipe):
        command = "tag --vocabulary FILE` with your labels" if "labels_hash" in recipe else "verify --repair`"
        raise DamagedStore(f"{path} is missing or has changed. Run `pool5 {command}, or restore it from a copy.")
    return Vocabulary.load(path)


def vocabularies(root: Path) -> Vocabularies:
    return {name: _load(root, name, r) for name, r in manifest.recipes(root).items() if r["kind"] == "tags"}


def write(root: Path, sets: Vocabularies, hashes: Hashes, embeddings: np.ndarray) -> None:
    for name, labels in sets.items():
        write_tags(root / name, hashes, labels.tag(embeddings))


def fill(store: FeatureStore) -> dict[str, int]:
    """Tag every embedding that a tag set lacks, and count them by set. The caller holds the store's lock."""
    counts = {}
    for name, recipe in store.recipes.items():
        if recipe["kind"] == "tags" and manifest.EMBEDDING in store.recipes:
            embeddings, tags = store.arrays(manifest.EMBEDDING), store.feature_set(name)
            counts[name] = 0
            with tqdm(desc=name, unit=" images", delay=2, disable=None) as progress:
                for missing in tags.lacking(embeddings):
                    sets = {name: _load(store.root, name, recipe)}
                    rows = embeddings.select(missing, mapped=False)
                    for places in np.split(
                        np.arange(len(missing)), range(MERGED_TAG_ROWS, len(missing), MERGED_TAG_ROWS)
                    ):
                        write(store.root, sets, missing[places], rows.read(places))
                        progress.update(len(places))
                    tags.save_index()
                    counts[name] += len(missing)
    return counts
