"""CQA's default scorer: its features, its evidence and its network."""
