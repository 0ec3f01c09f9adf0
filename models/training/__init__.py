"""Training any model: splits, the loader, the one loop and its checkpoints."""
