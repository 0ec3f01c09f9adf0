"""Adds tag sets to a store, and writes the tags of its embeddings."""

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


def _save_vocabulary(root: Path, name: str, file: bytes, **more_recipe: str) -> manifest.Recipe:
    """Write the store's own copy of a vocabulary, and return the tag set's recipe."""
    recipe = {"kind": "tags", "weights": hub.SIGLIP, "vocabulary_hash": content_hash(file), **more_recipe}
    with atomic_path(manifest.vocabulary_path(root, name)) as temporary:
        temporary.write_bytes(file)
    return recipe


def add_set(root: Path, name: str, vocabulary_file: bytes, **more_recipe: str) -> None:
    """Give the store a tag set and its own copy of the vocabulary. The caller holds the store's lock.

    A set of that name gets the new recipe in one step, so it must hold no tags from another vocabulary.
    """
    recipe = _save_vocabulary(root, name, vocabulary_file, **more_recipe)
    contents = manifest.read(root)
    entry = contents["feature_sets"].setdefault(name, {"computed_with": []})
    entry["recipe"] = recipe
    manifest.write(root, contents)


def with_default_tags(root: Path, recipes: dict[str, manifest.Recipe]) -> dict[str, manifest.Recipe]:
    """The recipes, with the default tag set added and its vocabulary saved if the store gets its first embeddings."""
    name = manifest.DEFAULT_TAGS
    if manifest.EMBEDDING not in recipes or name in manifest.recipes(root):
        return recipes
    return {**recipes, name: _save_vocabulary(root, name, vocabulary.DEFAULT.read_bytes())}


def _load(root: Path, name: str, recipe: manifest.Recipe) -> Vocabulary:
    path = manifest.vocabulary_path(root, name)
    if not manifest.has_vocabulary(root, name, recipe):
        command = "tag --vocabulary FILE` with your labels" if "labels_hash" in recipe else "verify --repair`"
        raise DamagedStore(f"{path} is missing or has changed. Run `pool5 {command}, or restore it from a copy.")
    return Vocabulary.load(path)


def vocabularies(root: Path) -> Vocabularies:
    """The vocabulary of each of the store's tag sets."""
    recipes = manifest.recipes(root)
    return {name: _load(root, name, recipe) for name, recipe in recipes.items() if recipe["kind"] == "tags"}


def write(root: Path, sets: Vocabularies, hashes: Hashes, embeddings: np.ndarray) -> None:
    """Write one shard of tags for these embeddings into each tag set."""
    for name, labels in sets.items():
        write_tags(root / name, hashes, labels.tag(embeddings))


def fill(store: FeatureStore) -> dict[str, int]:
    """Tag every embedding that a tag set lacks, and count them by set. The caller holds the store's lock."""
    if manifest.EMBEDDING not in store.recipes:
        return {}
    return {name: _fill_set(store, name) for name, recipe in store.recipes.items() if recipe["kind"] == "tags"}


def _fill_set(store: FeatureStore, name: str) -> int:
    embeddings = store.arrays(manifest.EMBEDDING)
    tags = store.feature_set(name)
    count = 0
    with tqdm(desc=name, unit=" images", delay=2, disable=None) as progress:
        for missing in tags.lacking(embeddings):
            sets = {name: _load(store.root, name, store.recipes[name])}
            rows = embeddings.select(missing, mapped=False)
            for start in range(0, len(missing), MERGED_TAG_ROWS):
                places = np.arange(start, min(start + MERGED_TAG_ROWS, len(missing)))
                write(store.root, sets, missing[places], rows.read(places))
                progress.update(len(places))
            tags.save_index()
            count += len(missing)
    return count
