"""Listing and fetching objects from S3 and other object stores, through fsspec."""
