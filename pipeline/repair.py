"""The `verify` command. `stores.upkeep.verify` checks and repairs, and this remakes lost tags and reports."""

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
    """Verify a store, and return the text to print. Raises DamagedStore for any damage that remains."""
    root = manifest.locate(store)
    findings = verify(root, repair)
    if not findings.problems:
        notes = _notes(findings)
        headline = "No damage was found" if notes else "The store is sound"
        return f"{headline}: {findings.shards:,} shards and the catalog were checked.{notes}"
    problems = listed(findings.problems, MOST_PROBLEMS)
    if not repair:
        raise DamagedStore(f"The store is damaged:{problems}\nRun `pool5 verify --repair`, then `pool5 extract`.")

    with manifest.writing(root):
        repaired = FeatureStore(root)
        _restore_default_vocabulary(repaired)
        tagging.fill(repaired)
    after = verify(root)
    if after.problems:
        raise DamagedStore(f"This could not be repaired:{listed(after.problems, MOST_PROBLEMS)}")
    return _describe_repair(root, problems) + _notes(after)


def _restore_default_vocabulary(store: FeatureStore) -> None:
    """If the store's copy is lost or damaged, and pool5 ships that same vocabulary, write it again."""
    name = manifest.DEFAULT_TAGS
    recipe = store.recipes.get(name, {})
    shipped = vocabulary.shipped_name(recipe.get("vocabulary_hash"))
    if not shipped or manifest.has_vocabulary(store.root, name, recipe):
        return
    damaged_copy = manifest.vocabulary_path(store.root, name)
    if damaged_copy.exists():
        aside.keep_copy(store.root, damaged_copy)
    tagging.add_set(store.root, name, vocabulary.SHIPPED[shipped].read_bytes())


def _describe_repair(root: Path, problems: str) -> str:
    lines = [f"Repaired, keeping every sound row:{problems}"]
    if (root / aside.FOLDER).exists():
        lines.append(f"The files taken out of use are in {printable(str(root / aside.FOLDER))}, which you may delete.")
    lines.append("Run `pool5 extract` to compute anything that was lost.")
    store = FeatureStore(root)
    if any(len(store.feature_set(name)) == 0 for name in manifest.recipes(root)):
        lines.append("If a feature folder is only unmounted, mount it and repair again instead.")
    return "\n".join(lines)


def _notes(findings: Findings) -> str:
    """Lines about features that the catalog does not yet show. They are no damage."""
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
