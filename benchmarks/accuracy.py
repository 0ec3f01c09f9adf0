"""Cosine between extracted features and the float32 reference, for each folder of photos, and for hard pictures."""

import functools
import tempfile

import click
import numpy as np
import torch

import pipeline
from benchmarks import hard_pictures
from benchmarks.reference import Reference, cosines
from stores import FeatureStore
from stores.names import full_path, unescape


def report(folder, store, expected):
    """Print a line for each array set. `expected(name, paths)` gives the reference's features."""
    rows = [row for row in store.catalog().to_pylist() if row["status"] == "stored"]
    paths = tuple(sorted(unescape(full_path(row["source"], row["path"])) for row in rows))
    for name, recipe in store.recipes.items():
        if recipe["kind"] != "array":
            continue
        match = cosines(store.features(name, paths), expected(name, paths))
        figures = f"mean {match.mean():.5f}, least {match.min():.5f} ({paths[np.argmin(match)]})"
        print(f"{len(paths):,} in {folder}, {name} {recipe['dtype']}: {figures}", flush=True)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1)
@click.option("--hard", default=6, show_default=True, help="Generate this many of each kind: dark, harsh, drawn, ...")
@click.option("--features", default="vgg16,resnet50,resnet50-flip,inception,tags", show_default=True)
@click.option("--dtype", "dtypes", multiple=True, default=["float16"], help="Repeatable.")
@click.option("--weights")
def main(folders, hard, features, dtypes, weights):
    torch.backends.cudnn.allow_tf32 = False
    if hard:
        scratch = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="hard-pictures-"))
        folders = (*folders, hard_pictures.write(scratch, hard))

    @functools.cache
    def expected(name, paths):
        return Reference(name, weights).to("cuda" if torch.cuda.is_available() else "cpu").of_files(paths)

    for folder in folders:
        for dtype in dtypes:
            with tempfile.TemporaryDirectory() as root:
                pipeline.extract(folder, root, features, dtype=dtype, weights=weights, quiet=True)
                report(folder, FeatureStore(root), expected)
        expected.cache_clear()


if __name__ == "__main__":
    main()
