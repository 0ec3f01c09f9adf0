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


def finished_store(root, crawl, count):
    """Empty files, and a store whose catalog, random embeddings and tags (in shards of 500) say that they are done."""
    for number in range(count):
        if number % 1000 == 0:
            (folder := crawl / f"{number // 1000:04d}").mkdir(parents=True)
        os.close(os.open(f"{folder}/{number}.jpg", os.O_CREAT))
    with tempfile.TemporaryDirectory() as folder:  # for the real recipes
        pipeline.extract(write(folder, {"a.jpg": jpeg(0)}), root, "tags", quiet=True)
    for shard in [*root.glob("siglip/*.h5"), *root.glob("tags/*.parquet")]:
        shard.unlink()
    files = pa.concat_tables(find([crawl], root))
    hashes = [content_hash(b"%d" % number) for number in range(count)]
    chance, vocabularies = np.random.default_rng(0), tagging.vocabularies(root)
    for start in range(0, count, 500):
        part = hashes[start : start + 500]
        vectors = (chance.standard_normal((len(part), 768), np.float32) / 768**0.5).astype(np.float16)
        write_shard(root / "siglip", part, vectors)
        tagging.write(root, vocabularies, part, vectors)
    same = {"source": str(crawl), "status": "stored", "retry": False, "features": "siglip", "format": "JPEG"}
    same |= {"width": 500, "height": 375, "size": 0, "progressive": False}
    columns = {field.name: pa.repeat(pa.scalar(same.get(field.name), field.type), count) for field in catalog.SCHEMA}
    columns |= {"path": files["path"], "stamp": files["stamp"], "content_hash": hashes}
    put_rows(root, pa.table(columns).cast(catalog.SCHEMA), afresh=True)
    manifest.save_indexes(root)


def commands(original, crawl, count):
    """On a copy of the store, as the last few change it."""
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        root = shutil.copytree(original, Path(folder, "store"))
        rows = (
            f"{n},user{n % 5000},a post for @user{n % 4999},2024-05-{n % 28 + 1:02d},{n}.jpg\n" for n in range(count)
        )
        posts = "post_id,author,text,created_at,image\n" + "".join(rows)
        write(folder, {"posts.csv": posts.encode(), "pets.txt": b"cat\ndog\nparrot\n"})
        os.sync()
        print(f"{count:,} files", flush=True)
        subprocess.run([sys.executable, "-c", CALLS, root, str(count), crawl], check=True)
        for name, arguments in {
            "extract, unchanged": ["extract", "--images", crawl],
            "status": ["status"],
            "verify": ["verify"],
            "report": ["report", "--out", f"{folder}/report.html"],
            "search --like": ["search", "--like", "7.jpg"],
            "search TEXT": ["search", "a red bicycle"],
            "import, a post for each file": ["import", "posts", f"{folder}/posts.csv"],
            "tag, three labels": ["tag", "--vocabulary", f"{folder}/pets.txt"],
            "remove": ["remove", "8.jpg"],
            "compact": ["compact"],
        }.items():
            output = timed(f"  {name}", *command(*arguments, "--store", root))
            assert arguments[0] != "extract" or f"({count:,} unchanged)" in output


def memory(scratch):
    """With tiny networks, which get through many images and leave the pipeline's own buffers in view."""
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
            root, crawl = scratch / f"store-{count}", scratch / f"empty-{count}"
            if not root.exists():
                finished_store(root, crawl, count)
            commands(root, crawl, count)
        if with_memory:
            crawls.build(photos, "small", 20_000, scratch / "small")
            memory(scratch)


if __name__ == "__main__":
    main()
