"""A trained run: its folder, results and report, and evaluation and prediction with it."""
