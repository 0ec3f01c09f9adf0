"""Text for every model: words, TF-IDF and frozen sentence embeddings."""
