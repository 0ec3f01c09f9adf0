"""CAMN's default ranker: its vectors, its evidence and its network."""
