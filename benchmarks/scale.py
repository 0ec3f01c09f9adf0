"""What a large store costs: an unchanged rerun, opening, `status`, and reading before the decoder."""

import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pyarrow as pa

from benchmarks import crawls, limits
from pipeline.find import find
from pipeline.registry import SPECS
from stores import catalog, manifest
from stores.keys import content_hash
from stores.shards import write_shard
from stores.tags import write_tags
from tests.pipeline.pictures import write_tiny_weights

OPEN = """
import sys, time
started = time.perf_counter()
from stores import FeatureStore
store = FeatureStore(sys.argv[1])
store.features("siglip", ["7.jpg"])
first = time.perf_counter()
store.select("siglip", store.arrays("siglip").keys[::100]).read()
print(f"import, open and first row {first - started:.2f} s; a row in every 100 {time.perf_counter() - first:.2f} s")
"""


def timed(label, *arguments):
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        peak = next(line for line in output.splitlines() if line.startswith("VmHWM"))
    print(f"{label}: {time.perf_counter() - started:.2f} s, {int(peak.split()[1]) / 1000:.0f} MB at most")
    return output


def command(*arguments):
    """`pool5 ...`, followed by its own peak memory."""
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); import cli; cli.main()"
    return "-c", report, *arguments


def finished_store(root, crawl, count):
    """Empty files, and a store whose catalog, embeddings and tags (in shards of 500) say that they are done."""
    for number in range(count):
        if number % 1000 == 0:
            (folder := crawl / f"{number // 1000:04d}").mkdir(parents=True)
        os.close(os.open(f"{folder}/{number}.jpg", os.O_CREAT))
    ((source, files),) = find([crawl], root).items()
    hashes = [content_hash(b"%d" % number) for number in range(count)]
    manifest.create(root)
    manifest.register(root, "siglip", SPECS["siglip"].recipe())
    manifest.register(root, "tags", {"kind": "tags"})
    words = pa.array([["word"] * 10] * 500)
    for start in range(0, count, 500):
        part = hashes[start : start + 500]
        write_shard(root / "siglip", part, np.ones((len(part), 768), np.float16))
        write_tags(root / "tags", part, {"labels": words[: len(part)], "mids": words[: len(part)]})
    same = {"source": source, "status": "stored", "retry": False, "features": "siglip"}
    columns = {field.name: pa.repeat(pa.scalar(same.get(field.name), field.type), count) for field in catalog.SCHEMA}
    catalog.rewrite(root, pa.table(columns | {"path": files["path"], "stamp": files["stamp"], "content_hash": hashes}))


def reading(photos, scratch):
    loose = crawls.build(photos, "small", 20_000, scratch / "small")
    if not (tars := scratch / "tars").exists():
        tars.mkdir()
        for folder in loose.iterdir():
            with tarfile.open(tars / f"{folder.name}.tar", "w") as archive:
                archive.add(folder, ".")
    for crawl in (loose, tars):
        for threads in (1, 8):
            rate = max(limits.reading(crawl, threads) for _ in range(3))
            print(f"read, hash and screen {crawl.name}, {threads} threads: {rate:,.0f} files/s")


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
            output = timed(f"{count:,} files, unchanged rerun", *command("extract", "--images", crawl, "--store", root))
            assert f"({count:,} unchanged)" in output
            timed(f"{count:,} files, status", *command("status", "--store", root))
            subprocess.run([sys.executable, "-c", OPEN, root], check=True)
        reading(photos, scratch)
        if with_memory:
            memory(scratch)


if __name__ == "__main__":
    main()
