"""Finds near-duplicates, such as resized, recompressed and lightly cropped copies, from a store's embeddings."""

from pipeline.duplicates.command import describe, duplicates

__all__ = ["describe", "duplicates"]
