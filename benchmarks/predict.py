"""Times a warm `predict` for one row with no store: without a picture, and with a JPEG that the run has never seen."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from models import load
from stores.tables import read_table
from stores.tables.schema import KINDS


def timed_calls(run, rows):
    for row in rows:
        started, used = time.perf_counter(), time.process_time()
        run.predict([row])
        yield time.perf_counter() - started, time.process_time() - used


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
            (first, _), *warm = timed_calls(run, drafts)
            elapsed, cpu = (1000 * median(column) for column in zip(*warm, strict=True))
            print(f"{name}: first call {first:.1f} s; then a median of {elapsed:.0f} ms, and {cpu:.0f} ms of CPU time")


if __name__ == "__main__":
    main()
