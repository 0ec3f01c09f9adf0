"""Timing and accuracy scripts. Run each from a checkout, as in `python -m benchmarks.extract --help`."""
