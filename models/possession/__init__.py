"""Possession: whether the author of a post has the objects that it names. Start at `model`.

`finder` finds the objects, `labelling` gets labels for them, and `probe`, `lstm` and `baselines` are the scorers.
"""
