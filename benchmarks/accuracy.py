"""Cosine between a store's features and the float32 reference, over the photos that the store was made from."""

import click
import numpy as np
import torch

from benchmarks.reference import Reference, cosines
from stores import FeatureStore
from stores.names import full_path, unescape


@click.command(help=__doc__)
@click.argument("stores", nargs=-1, required=True)
@click.option("--weights")
def main(stores, weights):
    torch.backends.cudnn.allow_tf32 = False
    expected = {}
    for store in map(FeatureStore, stores):
        rows = [row for row in store.catalog().to_pylist() if row["status"] == "stored"]
        paths = tuple(sorted(unescape(full_path(row["source"], row["path"])) for row in rows))
        for name, recipe in store.recipes.items():
            if recipe["kind"] == "array":
                if (name, paths) not in expected:
                    network = Reference(name, weights).to("cuda" if torch.cuda.is_available() else "cpu")
                    expected[name, paths] = network.of_files(paths)
                match = cosines(store.features(name, paths), expected[name, paths])
                worst = paths[np.argmin(match)].rpartition("/")[2]
                print(f"{name} {recipe['dtype']}: mean {match.mean():.5f}, least {match.min():.5f} ({worst})")


if __name__ == "__main__":
    main()
