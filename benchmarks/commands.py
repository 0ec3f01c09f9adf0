"""Times one model on real tables: each command from the shell, then the same calls from Python."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import click

import models
from stores.tables import read_table, write_rows

TABLES = {"camn": "posts", "cqa": "questions", "possession": "pairs"}


@contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - started:.2f} s", flush=True)


def watching(prefetch, seconds):
    """`prefetch`, counting the time in which the step waits for a batch and the time in which it works."""

    def watched(*arguments):
        mark = time.perf_counter()
        for batch in prefetch(*arguments):
            seconds["waiting"] += (started := time.perf_counter()) - mark
            yield batch
            seconds["working"] += (mark := time.perf_counter()) - started

    return watched


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(list(TABLES)))
@click.argument("train_table")
@click.argument("test_table")
@click.option("--store", default="store")
def main(model, train_table, test_table, store):
    with tempfile.TemporaryDirectory() as folder:
        first = read_table(TABLES[model], test_table).arrow[:1].to_pylist()
        write_rows(first, one := f"{folder}/one.parquet")
        run, out = f"{folder}/run", f"{folder}/out.jsonl"
        for label, arguments in {
            "train": ["train", model, "--data", train_table, "--out", run],
            "evaluate": ["evaluate", run, "--data", test_table],
            "predict": ["predict", run, "--data", test_table, "--out", out],
            "predict one row": ["predict", run, "--data", one, "--out", out],
        }.items():
            with timed(f"{model}, command, {label}"):
                subprocess.run(
                    [sys.executable, "cli.py", *arguments, "--store", store], check=True, capture_output=True
                )

        load, train = models.load, models.train
        from models.training import loop

        with timed(f"{model}, Python, load and predict"):
            (loaded := load(run, store=store)).predict(test_table)
        with timed(f"{model}, Python, one more row"):
            loaded.predict([first[0] | {"text": first[0]["text"] + " again"}])
        seconds = Counter()
        with timed(f"{model}, Python, train"), patch.object(loop, "prefetch", watching(loop.prefetch, seconds)):
            train(model, train_table, store=store, out=f"{folder}/again", progress=False)
        print(f"{model}, steps wait for data {seconds['waiting'] / seconds.total():.1%} of {seconds.total():.1f} s")


if __name__ == "__main__":
    main()
