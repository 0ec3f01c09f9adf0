"""Labels with their SigLIP text embeddings, which turn image embeddings into tags."""

from pathlib import Path

from pipeline.tags.vocabulary.scoring import Settings, Vocabulary
from stores.keys import content_hash

DEFAULT = Path(__file__).with_name("default.safetensors")
# Every default that was ever released stays here, so that a store which loses its own copy can be repaired.
SHIPPED = {"default": DEFAULT, "default-0.1": DEFAULT.with_name("default-0.1.safetensors")}

__all__ = ["DEFAULT", "SHIPPED", "Settings", "Vocabulary", "shipped_name"]


def shipped_name(vocabulary_hash: str | None) -> str | None:
    """Which of pool5's own vocabularies has this hash, if any."""
    for name, path in SHIPPED.items():
        if content_hash(path.read_bytes()) == vocabulary_hash:
            return name
    return None
