"""Times a night, lookups and upkeep over a synthetic history of nightly crawls, with each command's peak memory."""

import os
import shutil
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.measure import command, timed
from pipeline.items import Item, to_table
from pipeline.specs import SPECS
from stores import catalog, manifest, runs
from stores.catalog.columns import with_all_columns
from stores.catalog.writer import CatalogWriter
from stores.keys import KEY, as_keys, content_hash
from stores.shards import Rows
from tests.pipeline.pictures import jpeg, write, write_tiny_weights

NIGHT = 10_000  # images, in one tar
SHARD = 512
START = datetime(2020, 1, 1, tzinfo=UTC)
LOOKUPS = """
import random, sys, time
def timed(label, code):
    started = time.perf_counter()
    exec(code, globals())
    print(f"  Python, {label}: {time.perf_counter() - started:.3f} s", file=sys.stderr)
root, nights = sys.argv[1], int(sys.argv[2])
def names(seed):
    chance = random.Random(seed)
    return [f"night{chance.randrange(nights)}/00000.tar/{chance.randrange(10_000):09d}.jpg" for _ in range(1000)]
first = names(0)[:1]
timed("import, open and first row", "from stores import FeatureStore; FeatureStore(root).features('siglip', first)")
timed("1,000 rows by path, newly opened", "(store := FeatureStore(root)).features('siglip', names(1))")
hashes = store.hashes(names(2))
timed("1,000 rows by hash, newly opened", "FeatureStore(root).features('siglip', hashes)")
timed("one row by path, 100 times", "for name in names(3)[:100]: store.features('siglip', [name])")
print(open("/proc/self/status").read())
"""
# Leaves out the reading, decoding and networks of a first run, which worker processes do in bounded memory.
WITHOUT_WORKERS = "import benchmarks.history as h, pipeline.execution.worker as w; w.Worker.run = h.store_at_once; "


def add_shards(folder, keys, width):
    """Write random vectors for these keys. Every shard gets the same ones."""
    values = np.random.default_rng(len(keys)).standard_normal((SHARD, width), np.float32).astype(np.float16)
    for start in range(0, len(keys), SHARD):
        some = keys[start : start + SHARD]
        rows = Rows(some, np.zeros(len(some), np.uint64), values[: len(some)])
        rows.checksums[:] = rows.computed_checksums()
        rows.save(folder)


def store_at_once(worker, task, crash_log=None):
    """A stand-in for `Worker.run` that stores a vector for each file without reading it."""
    files = task.files
    hashes = [content_hash(file.path.encode()) for file in files]
    worker.shared.claim(task.id, hashes, np.ones(len(files), bool))
    add_shards(worker.job.store / "siglip", as_keys(hashes), 8)
    pairs = zip(files, hashes, strict=True)
    return to_table([Item(file, file.path, 1, content_hash=key, features="siglip") for file, key in pairs])


def build_history(root, nights, width):
    """Each night is a source with the same file names as the others, as img2dataset gives them."""
    manifest.create(root)
    manifest.register(root, "siglip", {"kind": "array", "weights": "none", "shape": [width], "dtype": "float16"})
    chance = np.random.default_rng(0)
    writer = CatalogWriter(root)
    records = []
    numbers = pa.array([f"{number:09d}" for number in range(NIGHT)])
    for night in range(nights):
        keys = np.frombuffer(chance.bytes(16 * NIGHT).hex().encode(), KEY)
        add_shards(root / "siglip", keys, width)
        hashes = pa.array(keys).cast(pa.string())
        columns = {"content_hash": hashes, "key": numbers}
        columns["path"] = pc.binary_join_element_wise("00000.tar/", numbers, ".jpg", "")
        columns["url"] = pc.binary_join_element_wise("https://images.example.org/", hashes, ".jpg", "")
        columns["caption"] = pc.binary_join_element_wise("A photo of something or other, number", numbers, " ")
        day = START + timedelta(days=night)
        source = f"/crawls/night{night}"
        same = {"source": source, "archive": "00000.tar", "status": "stored", "features": "siglip", "retry": False}
        same |= {"stamp": night, "size": 20_000, "format": "JPEG", "run": f"night{night}", "first_seen": day}
        writer.add(catalog.with_values(with_all_columns(pa.table(columns)), True, **same))
        records.append(runs.Run(f"night{night}", "extract", runs.text_of(day), [source], outcome=runs.DONE))
    writer.commit()
    runs.write(root, records)
    manifest.save_indexes(root)


def time_two_nights(root, folder, label, first):
    """Extract two small crawls of new pictures, numbered from `first`."""
    options = ["--store", root, "--features", "vgg16", "--weights", folder / "weights", "--device", "cpu"]
    for night in range(first, first + 2):
        files = {f"{n:09d}.jpg": jpeg(n % 20) + b"%d %d" % (night, n) for n in range(1000)}
        crawl = write(folder / str(night), files)
        timed(f"a night of 1,000 files {label}", *command("extract", "--images", crawl, *options))


def time_commands(original, nights, quick):
    """Time the commands on a copy of the history. The copy is made of hard links, as no file changes in place."""
    with tempfile.TemporaryDirectory(dir=original.parent) as temporary:
        folder = Path(temporary)
        root = shutil.copytree(original, folder / "store", copy_function=os.link)
        write_tiny_weights(folder / "weights")
        os.sync()
        time_two_nights(folder / "empty", folder, "over an empty store", 0)
        time_two_nights(root, folder, f"over {nights * NIGHT:,} images", 2)
        timed("lookups", "-c", LOOKUPS, root, nights)
        half = (START + timedelta(days=nights // 2)).date()
        nightly = [
            ["status"],
            ["export", "--run", "night7", "--features", "siglip", "--out", folder / "night.parquet"],
            ["remove", "night5/00000.tar/000000005.jpg"],
            ["forget", "--source", "/crawls/night6"],
        ]
        over_everything = [
            ["search", "--like", "night3/00000.tar/000000007.jpg"],
            ["report", "--out", folder / "report.html"],
            ["verify"],
            ["export", "--features", "siglip", "--out", folder / "all"],
            ["compact"],
            ["forget", "--before", half],
        ]
        for arguments in nightly if quick else nightly + over_everything:
            timed(" ".join(map(str, arguments[:2])), *command(*arguments, "--store", root))


def time_first_run(folder, count):
    """Extract a list of `count` files, which names a few real ones through many links."""
    write(folder / "real", {f"{number:09d}.jpg": b"" for number in range(NIGHT)})
    with (folder / "list.txt").open("w") as file:
        for link in range(count // NIGHT):
            (folder / f"{link:05d}").symlink_to("real")
            file.writelines(f"{link:05d}/{number:09d}.jpg\n" for number in range(NIGHT))
    root = folder / "store"
    manifest.create(root)
    manifest.register(root, "siglip", SPECS["siglip"].recipe())
    arguments = ["extract", "--images", folder / "list.txt", "--store", root]
    for label in "a first run", "an unchanged rerun":
        timed(f"{label} over {count:,} listed files", *command(*arguments, before=WITHOUT_WORKERS))


@click.command(help=__doc__)
@click.option("--images", default=20_000_000, help="In the history, with 8 numbers each.")
@click.option("--wide", default=1_000_000, help="Images with 768 numbers each, for export and search.")
@click.option("--listed", default=10_000_000, help="Files for the first run.")
@click.option("--scratch", help="Keep the histories here.")
@click.option("--quick", is_flag=True, help="Leave out the commands that go over the whole history.")
def main(images, wide, listed, scratch, quick):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(scratch or temporary)
        for count, width in (images, 8), (wide, 768):
            if count and not (scratch / f"{count}x{width}").exists():
                build_history(scratch / f"{count}x{width}", count // NIGHT, width)
        if images:
            time_commands(scratch / f"{images}x8", images // NIGHT, quick)
        if wide:
            store = ["--store", scratch / f"{wide}x768"]
            for out in "all.parquet", "folder":
                timed(f"export of {wide:,} x 768 to {out}", *command("export", "--out", Path(temporary, out), *store))
            timed(f"search of {wide:,} x 768", *command("search", "--like", "night3/00000.tar/000000007.jpg", *store))
        if listed:
            time_first_run(Path(temporary, "listed"), listed)


if __name__ == "__main__":
    main()
