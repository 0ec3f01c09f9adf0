"""Finding resized, recompressed and lightly cropped copies among a store's embeddings."""

from pipeline.duplicates.command import describe, duplicates

__all__ = ["describe", "duplicates"]
