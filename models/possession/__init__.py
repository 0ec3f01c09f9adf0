"""Possession: whether the author of a post has the objects that it names."""
