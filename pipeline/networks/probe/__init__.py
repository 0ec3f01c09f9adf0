"""The start-up check: built-in pictures go down the real path, and the results are compared with reference values."""
