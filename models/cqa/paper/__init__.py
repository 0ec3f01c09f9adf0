"""CQA's networks as the paper publishes them, with the baselines and ablations of its tables."""
