"""Tags a store with another vocabulary from its stored embeddings, without reading any image."""

import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.tags import tagging
from pipeline.tags.embeddings import require_embeddings
from pipeline.tags.vocabulary import SHIPPED, Vocabulary, shipped_name
from pipeline.tags.vocabulary.own import Entry, read_labels
from stores import FeatureStore, manifest
from stores.errors import InputError, Pool5Error
from stores.files import StrPath, sync
from stores.keys import content_hash
from stores.shard_folder import ShardFolder
from stores.tags import TagShard
from stores.upkeep.erase import erase_removed
from stores.upkeep.set_folders import is_dead_link

MAX_NAME_BYTES = 200  # a set's name is also that of a folder


@dataclass(frozen=True)
class Retagged:
    """The summary that `retag` returns."""

    name: str  # of the tag set
    labels: int
    images: int  # tagged by this run
    replaced: bool  # whether the set had another vocabulary before
    earlier: str | None = None  # that vocabulary's name, if pool5 ships it

    def describe(self) -> str:
        replaced = ", in place of its earlier vocabulary" if self.replaced else ""
        done = f"Tagged {self.images:,} images" if self.images else "Every image was already tagged"
        lines = [
            f"{done} with {self.labels:,} labels as {self.name}{replaced}.",
            f'Read them with store.tags(images, "{self.name}"). `pool5 extract` will keep them up to date.',
        ]
        if self.earlier:
            lines.append(
                "Runs that were trained on the earlier tags refuse these. "
                f"`pool5 tag --vocabulary {self.earlier}` brings the earlier tags back."
            )
        return "\n".join(lines)


def retag(store: StrPath, vocabulary: StrPath = "default", weights: StrPath | None = None) -> Retagged:
    """Give the store a tag set named after a file of labels, or move its default tags to one of pool5's vocabularies.

    An edited file replaces the set that it made before.
    """
    if str(vocabulary) in SHIPPED and not Path(vocabulary).is_file():
        return _use_shipped(store, SHIPPED[str(vocabulary)])
    return _use_own(store, Path(vocabulary), weights)


def _use_shipped(store: StrPath, path: Path) -> Retagged:
    name = manifest.DEFAULT_TAGS
    file = path.read_bytes()
    file_hash = content_hash(file)
    with manifest.writing(Path(store)):
        reader = _open_for_tagging(store, name)
        earlier_hash = reader.recipes.get(name, {}).get("vocabulary_hash")
        if earlier_hash != file_hash or not manifest.has_vocabulary(reader.root, name, reader.recipes[name]):
            _replace_vocabulary(reader.root, name, file)
        images = _tag_missing(store, name)
    replaced = earlier_hash not in (None, file_hash)
    earlier = shipped_name(earlier_hash) if replaced else None
    return Retagged(name, len(Vocabulary.load(path).labels), images, replaced, earlier)


def _use_own(store: StrPath, path: Path, weights: StrPath | None) -> Retagged:
    entries = read_labels(path)
    name = set_name(path)
    # The text tower's last digits differ between machines, so sameness is judged on the words.
    labels_hash = content_hash(repr([tuple(entry) for entry in entries]).encode())
    with manifest.writing(Path(store)):
        reader = _open_for_tagging(store, name)
        earlier_hash = reader.recipes.get(name, {}).get("labels_hash")
        if earlier_hash != labels_hash or not manifest.has_vocabulary(reader.root, name, reader.recipes[name]):
            file = _encode(reader, entries, weights).to_bytes()
            _replace_vocabulary(reader.root, name, file, labels_hash=labels_hash)
        images = _tag_missing(store, name)
    return Retagged(name, len(entries), images, replaced=earlier_hash not in (None, labels_hash))


def _open_for_tagging(store: StrPath, name: str) -> FeatureStore:
    reader = FeatureStore(store)
    require_embeddings(reader)  # or else tags would be deleted that cannot be made again
    folder = reader.root / name
    if is_dead_link(folder):
        raise Pool5Error(
            f"{folder} is a link to {folder.readlink()}, which is not there. Mount its disk, or delete the link if it "
            "is gone for good."
        )
    return reader


def _tag_missing(store: StrPath, name: str) -> int:
    """Tag every embedding that lacks tags, and return how many this set lacked."""
    reader = FeatureStore(store)
    erase_removed(reader)
    if damage := reader.feature_set(name).damage:
        raise damage[0]
    return tagging.fill(reader)[name]


def set_name(path: Path) -> str:
    """The tag set's name for a file of labels. Its prefix keeps tags.txt or vgg16.txt apart from the built-in sets."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stem = re.sub(r"\W+", "-", stem).strip("-")
    if not stem or len(stem.encode()) > MAX_NAME_BYTES:
        raise InputError(f"The tag set is named after {path.name!r}. Rename the file to a few plain words.")
    return f"{manifest.DEFAULT_TAGS}-{stem}"


def _encode(store: FeatureStore, entries: list[Entry], weights: StrPath | None) -> Vocabulary:
    from pipeline.networks.siglip_text import TextTower
    from pipeline.tags.vocabulary.build import plain_vocabulary

    return plain_vocabulary(TextTower.for_store(store, weights), entries)


def _replace_vocabulary(root: Path, name: str, vocabulary_file: bytes, **more_recipe: str) -> None:
    # In this order, a crash never leaves tags under another vocabulary. The folder stays, as it may be another disk's.
    shards = [root / name / shard for shard in ShardFolder(root / name, TagShard).names()]
    for path in shards:
        path.unlink()
    for folder in {path.parent for path in shards}:
        sync(folder)
    tagging.add_set(root, name, vocabulary_file, **more_recipe)
