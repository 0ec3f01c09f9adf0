"""Tagging a store from its embeddings, with no image read."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pipeline.tags import tagging
from pipeline.tags.vocabulary import Vocabulary
from pipeline.tags.vocabulary.own import Entry, read_labels
from stores import FeatureStore, manifest
from stores.errors import InputError
from stores.files import StrPath
from stores.keys import content_hash
from stores.upkeep.erase import erase_removed


@dataclass(frozen=True)
class Retagged:
    name: str  # of the tag set
    labels: int
    images: int  # tagged by this run
    replaced: bool  # whether the set had another vocabulary before

    def describe(self) -> str:
        replaced = ", in place of its earlier vocabulary" if self.replaced else ""
        done = f"Tagged {self.images:,} images" if self.images else "Every image was already tagged"
        return (
            f"{done} with {self.labels:,} labels as {self.name}{replaced}.\n"
            f'Read them with store.tags(images, "{self.name}"). `pool5 extract` will keep them up to date.'
        )


def retag(store: StrPath, vocabulary: StrPath, weights: StrPath | None = None) -> Retagged:
    """Give the store a tag set named after the file. An edited file replaces the set that it made before."""
    path = Path(vocabulary)
    entries, name = read_labels(path), set_name(path)
    # The text tower's last digits differ between machines, so sameness is judged on the words.
    labels_hash = content_hash(repr([tuple(entry) for entry in entries]).encode())
    with manifest.writing(Path(store)):
        reader = FeatureStore(store)
        if damage := reader.arrays(manifest.EMBEDDING).damage:
            raise damage[0]
        before = reader.recipes.get(name, {}).get("labels_hash")
        if before != labels_hash or not manifest.has_vocabulary(reader.root, name, reader.recipes[name]):
            _install(reader.root, name, _encode(reader, entries, weights), labels_hash)
            reader = FeatureStore(store)
        erase_removed(reader)
        if damage := reader.feature_set(name).damage:
            raise damage[0]
        return Retagged(name, len(entries), tagging.fill(reader)[name], before not in (None, labels_hash))


def set_name(path: Path) -> str:
    # The prefix keeps a file called tags.txt or vgg16.txt away from the built-in sets.
    stem = re.sub(r"\W+", "-", Path(path.name.lower().removesuffix(".gz")).stem).strip("-")
    if not stem or len(stem.encode()) > 200:
        raise InputError(f"The tag set is named after {path.name!r}. Rename the file to a few plain words.")
    return f"{manifest.DEFAULT_TAGS}-{stem}"


def _encode(store: FeatureStore, entries: list[Entry], weights: StrPath | None) -> Vocabulary:
    from pipeline.networks.siglip_text import TextTower
    from pipeline.tags.vocabulary.build import plain_vocabulary

    return plain_vocabulary(TextTower.for_store(store, weights), entries)


def _install(root: Path, name: str, vocabulary: Vocabulary, labels_hash: str) -> None:
    # In this order, a crash never leaves tags under another vocabulary, or where `remove` would not look.
    if (root / name).exists():
        shutil.rmtree(root / name)
    manifest.unregister(root, name)
    tagging.add_set(root, name, vocabulary.to_bytes(), labels_hash=labels_hash)
