"""Times a warm `embed` call for one photo, beside the time that its networks take on that photo, already decoded."""

import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click

import pipeline
from pipeline.networks.runner import Runner


def timed_calls(paths, features, weights):
    """For each photo, the seconds of the whole call and of the networks within it."""
    seconds = []

    def timed(*arguments, run=Runner.__call__):
        started = time.perf_counter()
        run(*arguments)
        seconds.append(time.perf_counter() - started)

    with patch.object(Runner, "__call__", timed):
        for path in paths:
            started = time.perf_counter()
            pipeline.embed([path], features, weights=weights)
            yield time.perf_counter() - started, seconds[-1]


@click.command(help=__doc__)
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--features", "choices", multiple=True, default=["vgg16,resnet50,tags", "tags", "resnet50"])
@click.option("--count", default=40, show_default=True)
@click.option("--weights")
def main(photos, choices, count, weights):
    paths = sorted(photos.iterdir())[: count + 1]
    for features in choices:
        (first, _), *warm = timed_calls(paths, features, weights)
        whole = 1000 * median(call for call, _ in warm)
        networks = 1000 * median(within for _, within in warm)
        print(
            f"{features}: first call {first:.1f} s; then a median of {whole:.1f} ms, "
            f"its networks {networks:.1f} ms, {whole / networks:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
