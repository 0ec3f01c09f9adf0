"""Labels with their SigLIP text embeddings, which turn image embeddings into tags."""

from pathlib import Path

from pipeline.tags.vocabulary.scoring import Settings, Vocabulary

DEFAULT = Path(__file__).with_name("default.safetensors")

__all__ = ["DEFAULT", "Settings", "Vocabulary"]
