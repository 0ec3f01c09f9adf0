"""From image embeddings to tags: the vocabulary, its scoring, and a store's tag sets."""
