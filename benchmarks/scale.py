"""Times every command and Python call on a store, small and large, and the reading that comes before the decoder."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pyarrow as pa

import pipeline
from benchmarks import crawls
from benchmarks.measure import command, timed
from pipeline.inputs.find import find
from pipeline.tags import tagging
from stores import catalog, manifest
from stores.keys import content_hash
from stores.shards import write_shard
from tests.builders import put_rows
from tests.pipeline.pictures import jpeg, write, write_tiny_weights

FOLDER_FILES = 1000
SHARD_ROWS = 500
CALLS = """
import random, sys, time
def timed(label, code):
    started = time.perf_counter()
    exec(code, globals())
    print(f"  Python, {label}: {time.perf_counter() - started:.3f} s")
root, count = sys.argv[1], int(sys.argv[2])
names = [f"{number}.jpg" for number in random.Random(0).choices(range(count), k=1000)]
timed("first row", "from stores import FeatureStore; (s := FeatureStore(root)).features('siglip', ['7.jpg'])")
timed("features of 1,000", "s.features('siglip', names)")
timed("features of 1, 100 times", "for name in names[:100]: s.features('siglip', [name])")
timed("tags of 1,000", "s.tags(names)")
timed("tags of 1, 100 times", "for name in names[:100]: s.tags([name])")
timed("catalog", "s.catalog()")
timed("unchanged rerun", "from pipeline import extract; extract(sys.argv[3], root, quiet=True)")
"""


def write_empty_files(crawl, count):
    for number in range(count):
        if number % FOLDER_FILES == 0:
            folder = crawl / f"{number // FOLDER_FILES:04d}"
            folder.mkdir(parents=True)
        os.close(os.open(f"{folder}/{number}.jpg", os.O_CREAT))


def finished_store(root, crawl, count):
    """Make a crawl of empty files, and a store whose catalog, random embeddings and tags say that they are done."""
    write_empty_files(crawl, count)
    with tempfile.TemporaryDirectory() as folder:  # for the real recipes
        pipeline.extract(write(folder, {"a.jpg": jpeg(0)}), root, "tags", quiet=True)
    for shard in [*root.glob("siglip/*.h5"), *root.glob("tags/*.parquet")]:
        shard.unlink()

    hashes = [content_hash(b"%d" % number) for number in range(count)]
    chance = np.random.default_rng(0)
    vocabularies = tagging.vocabularies(root)
    for start in range(0, count, SHARD_ROWS):
        part = hashes[start : start + SHARD_ROWS]
        vectors = (chance.standard_normal((len(part), 768), np.float32) / 768**0.5).astype(np.float16)
        write_shard(root / "siglip", part, vectors)
        tagging.write(root, vocabularies, part, vectors)

    files = pa.concat_tables(find([crawl], root))
    same = {"source": str(crawl), "status": "stored", "retry": False, "features": "siglip", "format": "JPEG"}
    same |= {"width": 500, "height": 375, "size": 0, "progressive": False}
    columns = {field.name: pa.repeat(pa.scalar(same.get(field.name), field.type), count) for field in catalog.SCHEMA}
    columns |= {"path": files["path"], "stamp": files["stamp"], "content_hash": hashes}
    put_rows(root, pa.table(columns).cast(catalog.SCHEMA), afresh=True)
    manifest.save_indexes(root)


def posts_csv(count):
    """A post for each file."""
    rows = (f"{n},user{n % 5000},a post for @user{n % 4999},2024-05-{n % 28 + 1:02d},{n}.jpg\n" for n in range(count))
    return ("post_id,author,text,created_at,image\n" + "".join(rows)).encode()


def commands(original, crawl, count):
    """Time the calls and commands on a copy of the store, as the last few change it."""
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        root = shutil.copytree(original, Path(folder, "store"))
        write(folder, {"posts.csv": posts_csv(count), "pets.txt": b"cat\ndog\nparrot\n"})
        subprocess.run([sys.executable, *command("extract", "--images", crawl, "--store", root)], capture_output=True)
        os.sync()  # that untimed run has filled the kernel's caches, and indexed the copy
        print(f"{count:,} files", flush=True)
        subprocess.run([sys.executable, "-c", CALLS, root, str(count), crawl], check=True)

        def time_command(label, *arguments, store=root):
            return timed(f"  {label}", *command(*arguments, "--store", store))

        output = time_command("extract, unchanged", "extract", "--images", crawl)
        assert f"({count:,} unchanged)" in output
        time_command("status", "status")
        time_command("verify", "verify")
        time_command("report", "report", "--out", f"{folder}/report.html")
        time_command("search --like", "search", "--like", "7.jpg")
        time_command("search TEXT", "search", "a red bicycle")

        export = Path(folder, "all.parquet")
        output = time_command("export, embeddings and tags", "export", "--out", export)
        assert f"Wrote {count:,} rows" in output
        export.unlink()

        # `forget` gets the merged store, which has no table of posts to keep its features alive.
        merged = Path(folder, "merged")
        output = time_command("merge into a new store", "merge", root, store=merged)
        assert f"{count:,} new images" in output
        output = time_command("merge again, nothing new", "merge", root, store=merged)
        assert " 0 new images" in output
        output = time_command("forget every file", "forget", "--source", crawl, store=merged)
        assert f"freed {count:,} images" in output

        time_command("import, a post for each file", "import", "posts", f"{folder}/posts.csv")
        time_command("tag, three labels", "tag", "--vocabulary", f"{folder}/pets.txt")
        time_command("remove", "remove", "8.jpg")
        time_command("compact", "compact")


def memory(scratch):
    """Compare the peak memory of two runs. Their networks are tiny, so that the pipeline's own buffers show."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--weights", write_tiny_weights(Path(folder, "weights")), "--features", "vgg16,resnet50"]
        for count, pattern in (("2,000", "000[01]"), ("20,000", "*")):
            images = ["--images", f"{scratch}/small/{pattern}", "--store", Path(folder, count)]
            timed(f"extract, {count} images", *command("extract", *images, *options))


@click.command(help=__doc__)
@click.argument("photos")
@click.option("--files", multiple=True, default=[200, 1_000_000])
@click.option("--scratch", help="Keep the inputs here.")
@click.option("--memory", "with_memory", is_flag=True, help="Also compare peak memory at ten times the images.")
def main(photos, files, scratch, with_memory):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(scratch or temporary)
        timed("--help", *command("--help"))
        for count in files:
            root = scratch / f"store-{count}"
            crawl = scratch / f"empty-{count}"
            if not root.exists():
                finished_store(root, crawl, count)
            commands(root, crawl, count)
        if with_memory:
            crawls.build(photos, "small", 20_000, scratch / "small")
            memory(scratch)


if __name__ == "__main__":
    main()
