"""Times a warm `predict` for one row with no store: without a picture, and with a JPEG that the run has never seen."""

import time
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import click

from models import load
from stores.tables import read_table
from stores.tables.schema import KINDS


def timed_calls(run, rows):
    for row in rows:
        started = time.perf_counter()
        run.predict([row])
        yield time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("folder", metavar="RUN")
@click.argument("data", metavar="TABLE")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--count", default=40, show_default=True)
@click.option("--weights")
def main(folder, data, photos, count, weights):
    with TemporaryDirectory() as no_store:
        run = load(folder, no_store, weights=weights)
        kind = run.model.kind
        rows = read_table(kind, data).arrow[: 2 * count + 2].to_pylist()
        rows = [row | {KINDS[kind].key[0]: "draft", "image": None} for row in rows]  # each text comes once
        files = sorted(photos.iterdir())[: count + 1]
        pictured = [row | {"image": path.read_bytes()} for row, path in zip(rows[count + 1 :], files, strict=False)]
        for name, drafts in {"without a picture": rows[: count + 1], "with a picture": pictured}.items():
            first, *warm = timed_calls(run, drafts)
            deciles = [1000 * seconds for seconds in quantiles(warm, n=10)]
            print(f"{name}: first call {first:.1f} s; then a median of {deciles[4]:.0f} ms, 90% in {deciles[8]:.0f} ms")


if __name__ == "__main__":
    main()
