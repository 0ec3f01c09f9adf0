"""Turning a picture's bytes into an upright sRGB square, or into the reason that it cannot be decoded.

`screen.py` checks every file. `shard.py` then sends plain JPEGs to DALI, and all other pictures to `pillow.py`.
"""
