"""`verify` as users meet it: the store's checks, and with `repair` its tags made again from the embeddings."""

from pipeline.tags import tagging, vocabulary
from stores import FeatureStore, manifest
from stores.errors import DamagedStore
from stores.files import StrPath
from stores.keys import content_hash
from stores.upkeep.verify import verify


def check(store: StrPath = "store", repair: bool = False) -> str:
    """What was found. Damage that remains is raised."""
    findings = verify(store, repair)
    listed = "".join(f"\n  {problem}" for problem in findings.problems)
    if not findings.problems:
        return f"The store is sound: {findings.shards:,} shards and the catalog were checked."
    if not repair:
        raise DamagedStore(f"The store is damaged:{listed}\nRun `pool5 verify --repair`, then `pool5 extract`.")
    with manifest.writing(store):
        reader, shipped = FeatureStore(store), vocabulary.DEFAULT.read_bytes()
        if reader.recipes.get(manifest.DEFAULT_TAGS, {}).get("vocabulary_hash") == content_hash(shipped):
            tagging.add_set(reader.root, manifest.DEFAULT_TAGS, shipped)
        tagging.fill(reader)
    if left := verify(store).problems:
        raise DamagedStore("This could not be repaired:" + "".join(f"\n  {p}" for p in left))
    return f"Repaired, keeping every sound row:{listed}\nRun `pool5 extract` to compute what was lost."
