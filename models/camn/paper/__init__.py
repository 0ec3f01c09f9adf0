"""CAMN as published, and the methods that the paper compares it with."""
