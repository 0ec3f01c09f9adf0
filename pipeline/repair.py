"""`verify` as users meet it: the store's checks, and with `repair` its tags made again from the embeddings."""

from pathlib import Path

from pipeline.tags import tagging, vocabulary
from stores import FeatureStore, manifest
from stores.errors import DamagedStore
from stores.files import StrPath
from stores.names import listed, printable
from stores.upkeep import aside
from stores.upkeep.verify import Findings, verify

MOST_PROBLEMS = 100  # that are listed


def check(store: StrPath = "store", repair: bool = False) -> str:
    """What was found. Damage that remains is raised."""
    root = manifest.locate(store)
    findings = verify(root, repair)
    problems = listed(findings.problems, MOST_PROBLEMS)
    if not findings.problems:
        verdict = "No damage was found" if _notes(findings) else "The store is sound"
        return f"{verdict}: {findings.shards:,} shards and the catalog were checked.{_notes(findings)}"
    if not repair:
        raise DamagedStore(f"The store is damaged:{problems}\nRun `pool5 verify --repair`, then `pool5 extract`.")
    _make_tags_again(root)
    after = verify(root)
    if after.problems:
        raise DamagedStore(f"This could not be repaired:{listed(after.problems, MOST_PROBLEMS)}")
    lines = [f"Repaired, keeping every sound row:{problems}"]
    if (root / aside.FOLDER).exists():
        lines.append(f"The files taken out of use are in {printable(str(root / aside.FOLDER))}, which you may delete.")
    lines.append("Run `pool5 extract` to compute anything that was lost.")
    if any(not len(FeatureStore(root).feature_set(name)) for name in manifest.recipes(root)):
        lines.append("If a feature folder is only unmounted, mount it and repair again instead.")
    return "\n".join(lines) + _notes(after)


def _make_tags_again(root: Path) -> None:
    with manifest.writing(root):
        reader, name = FeatureStore(root), manifest.DEFAULT_TAGS
        recipe = reader.recipes.get(name, {})
        shipped = vocabulary.shipped_name(recipe.get("vocabulary_hash"))
        if shipped and not manifest.has_vocabulary(root, name, recipe):
            if (path := manifest.vocabulary_path(root, name)).exists():
                aside.keep_copy(root, path)
            tagging.add_set(root, name, vocabulary.SHIPPED[shipped].read_bytes())
        tagging.fill(reader)


def _notes(findings: Findings) -> str:
    """Where the catalog lags behind the features."""
    notes = ""
    if findings.found_again:
        notes += (
            f"\nFiles marked as lost whose features are back: {findings.found_again:,}. "
            "`pool5 verify --repair` marks them as stored again."
        )
    if findings.unnamed:
        notes += (
            f"\nImages with features that no catalog row names: {findings.unnamed:,}. A run is under way or was "
            "interrupted, or catalog rows were lost. `pool5 extract` on their crawl names them without computing them "
            "again. Until then, `pool5 remove` finds one by its file or its content hash."
        )
    return notes
