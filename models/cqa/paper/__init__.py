"""CQA's networks as published."""
