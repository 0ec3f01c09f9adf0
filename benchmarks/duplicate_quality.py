"""Fits the matrix behind `duplicates`, and measures the command on pictures that the fit has not seen.

python -m benchmarks.copies orig/photos copies/photos      # and so on for each set of pictures
pool5 extract --images orig --images copies --features tags --store copy-store
python -m benchmarks.duplicate_quality fit copy-store      # writes the matrix, and shows thresholds to choose from
python -m benchmarks.duplicate_quality measure copy-store

Originals are SET/NAME, and their copies SET/KIND/NAME.jpg. A checksum of SET/NAME puts each original, with its copies,
in the half for fitting or the half for measuring.
"""

import zlib

import click
import numpy as np
import pandas as pd
import safetensors.numpy

from pipeline.duplicates import duplicates, whitening
from pipeline.duplicates.whitening import unit
from stores import FeatureStore, manifest

VARIANCE_FLOOR = 0.3  # added to every variance, whose mean is 1, so that no direction is stretched much
FOLDS = 3
THRESHOLDS = (0.7, 0.75, 0.77, 0.78, 0.79, 0.8, 0.82, 0.85, 0.9)


def pictures(store: FeatureStore) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The originals by name, and the copies with the name of their `original`."""
    table = store.catalog(["path", "content_hash", "status"]).to_pandas()
    table = table[table.status == "stored"].sort_values("path").drop_duplicates("content_hash")
    parts = table.path.str.split("/")
    is_copy = parts.str.len() == 3
    table["set"] = parts.str[0]
    table["kind"] = parts.str[1]
    copied_path = table.set + "/" + parts.str[-1].str.removesuffix(".jpg")
    table["original"] = table.path.mask(is_copy, copied_path)
    checksums = table.original.map(lambda name: zlib.crc32(name.encode()))
    table["held_out"] = checksums % 2 == 1
    table["fold"] = checksums // 2 % FOLDS
    originals = table[~is_copy].set_index("path")
    copies = table[is_copy & table.original.isin(originals.index)]
    return originals, copies


def embeddings(store: FeatureStore, rows: pd.DataFrame) -> np.ndarray:
    return store.select(manifest.EMBEDDING, rows.content_hash.tolist()).read().astype(np.float32)


def fitted_matrix(store: FeatureStore, originals: pd.DataFrame, copies: pd.DataFrame) -> np.ndarray:
    """Whitens the sum of two covariances: that of the pictures, and that of the changes from a picture to its copy."""
    vectors = embeddings(store, originals)
    set_sizes = originals.groupby("set").set.transform("size").to_numpy()[:, None]
    balanced = vectors / set_sizes**0.25  # a set weighs as the square root of its size
    changes = embeddings(store, copies) - embeddings(store, originals.loc[copies.original])
    changes /= np.sqrt(np.linalg.norm(changes, axis=1, keepdims=True)).clip(1e-6)  # so the worst copies weigh less
    average = unit(balanced.mean(axis=0, keepdims=True))
    without_average = np.eye(vectors.shape[1]) - average.T @ average
    moments = [part.T @ part for part in (balanced @ without_average, changes @ without_average)]
    variances, directions = np.linalg.eigh(sum(moment / np.trace(moment) for moment in moments))
    matrix = without_average @ directions / np.sqrt(variances / variances.mean() + VARIANCE_FLOOR)
    usual_length = np.median(np.linalg.norm(vectors @ matrix, axis=1))
    return (matrix / usual_length).astype(np.float32)


def reaches_thresholds(cosines: pd.Series) -> pd.DataFrame:
    return pd.DataFrame({threshold: cosines >= threshold for threshold in THRESHOLDS})


@click.group()
def main() -> None:
    """Fit the whitening matrix, or measure `duplicates` with it."""


@main.command()
@click.argument("store", type=FeatureStore)
def fit(store: FeatureStore) -> None:
    """Write the matrix, and try thresholds by cross-validation within the half for fitting."""
    originals, copies = (rows[~rows.held_out].copy() for rows in pictures(store))
    for fold in range(FOLDS):
        matrix = fitted_matrix(store, originals[originals.fold != fold], copies[copies.fold != fold])
        vectors = unit(embeddings(store, originals) @ matrix)
        cosines = vectors @ vectors.T
        np.fill_diagonal(cosines, -1)
        to_closest_other = cosines.max(axis=1)
        originals.loc[originals.fold == fold, "cosine"] = to_closest_other[originals.fold == fold]
        copy_vectors = unit(embeddings(store, copies) @ matrix)
        their_originals = vectors[originals.index.get_indexer(copies.original)]
        to_own_original = (copy_vectors * their_originals).sum(axis=1)
        copies.loc[copies.fold == fold, "cosine"] = to_own_original[copies.fold == fold]
    found = reaches_thresholds(copies.cosine)
    joined = reaches_thresholds(originals.cosine)
    by_kind = found.groupby([copies.set, copies.kind]).mean()
    print(f"Copies found, with the kinds weighted alike:\n{by_kind.groupby('set').mean().round(3)}")
    print(f"Originals with another original within the threshold:\n{joined.groupby(originals.set).mean().round(3)}")
    safetensors.numpy.save_file({"matrix": fitted_matrix(store, originals, copies).astype(np.float16)}, whitening.FILE)


@main.command()
@click.argument("store", type=FeatureStore)
@click.option("--threshold", type=float)
def measure(store: FeatureStore, threshold: float | None) -> None:
    """Cluster the whole store, and count the held-out half."""
    cluster_of = duplicates(store.root, threshold=threshold).to_pandas().set_index("content_hash").cluster
    originals, copies = (rows.assign(cluster=rows.content_hash.map(cluster_of)) for rows in pictures(store))
    copies["found"] = copies.cluster == copies.original.map(originals.cluster)
    originals_per_cluster = pd.concat([originals, copies]).groupby("cluster").original.nunique()
    originals["joined"] = originals.cluster.map(originals_per_cluster) > 1
    originals = originals[originals.held_out]
    copies = copies[copies.held_out]
    print(f"Copies in their original's cluster:\n{copies.groupby('set').found.agg(['size', 'sum', 'mean']).round(3)}")
    print(copies.pivot_table("found", "set", "kind").round(3))
    joined = originals.groupby("set").joined.agg(["size", "sum", "mean"]).round(4)
    print(f"Originals in a cluster with another picture:\n{joined}")


if __name__ == "__main__":
    main()
