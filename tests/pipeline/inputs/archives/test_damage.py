"""No container ends a run or costs another file its row."""

import io
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.execution.guard import HUGE_PIXELS, ParserGuard
from pipeline.items import File
from stores import FeatureStore
from tests.pipeline.inputs.containers import COMPRESSORS, arrow, deflate64_zip, parquet, plain_tar, tar, zipped
from tests.pipeline.inputs.test_formats import HOLDERS
from tests.pipeline.pictures import encode, jpeg, scene, write

pytestmark = pytest.mark.timeout(120)
PHOTOS = {f"{number}.jpg": encode(scene(number, 16, 16)) for number in range(4)}
COLUMNS = {
    "key": list(PHOTOS),
    "image": [{"bytes": data, "path": name} for name, data in PHOTOS.items()],
    "more": [[data] for data in PHOTOS.values()],
}
SEEDS = {
    "tar": tar(PHOTOS),
    **{f"tar.{suffix}": compress(plain_tar(PHOTOS)) for suffix, compress in COMPRESSORS.items()},
    "zip": zipped(PHOTOS),
    "64.zip": deflate64_zip(PHOTOS),
    "parquet": parquet(**COLUMNS),
    "stream.arrow": arrow(**COLUMNS),
    "file.arrow": arrow(pa.ipc.new_file, **COLUMNS),
    "npz": HOLDERS["a.npz"][0],
    "h5": HOLDERS["pixels.h5"][0],
}
CAPS = """
import os, resource, signal
from pipeline.execution import guard
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guard.SECONDS, guard.PARSER_BYTES, guard.LARGE_PARSER_BYTES = 2, 50_000_000, 200_000_000
"""
# What pyarrow does when it meets the second row group of a file that has a column `poison`.
MEETS_POISON = """
from pipeline.inputs.archives import parquet
def read_group(file, number, columns, real=parquet._read_group):
    if number == 1 and "poison" in file.schema_arrow.names and "jpg" in columns:
        {}
    return real(file, number, columns)
parquet._read_group = read_group
"""


def mangled(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 6])):
        near = chance.randrange(min(600, len(data)))  # headers and indexes lie at the two ends
        at = chance.choice([near, len(data) - 1 - near, chance.randrange(len(data))])
        size = chance.choice([1, 1, 4, 8, 700])
        noise = chance.choice([chance.randbytes(size), bytes(size), b"\xff" * size, b"\xff\xff\xff\x7f"])
        data[at : at + len(noise)] = noise
    return data[: chance.randrange(len(data))] if chance.random() < 0.1 else data


def test_fuzzed_containers_end_no_run_and_cost_no_other_file(extract, tmp_path, in_workers):
    chance = random.Random(0)
    files = {f"{turn}/bad.{suffix}": mangled(data, chance) for turn in range(25) for suffix, data in SEEDS.items()}
    good = {f"{turn}/good.jpg": jpeg(turn % 3) for turn in range(25)}
    in_workers(CAPS)
    summary = extract(write(tmp_path / "crawl", files | good), max_set_aside=1)
    rows = FeatureStore(summary.store).catalog().to_pylist()
    assert {row["archive"] or row["path"] for row in rows} == {*files, *good}
    assert {row["path"] for row in rows if row["status"] == "stored"} >= {*good}


@pytest.mark.parametrize(
    ("deed", "reason"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed the decoder: SIGSEGV"),
        ("signal.pause()", "crashed the decoder: it was still at work"),
        ("bytes(10**11)", "too large: reading it takes over"),
        ("bytes(150_000_000)", None),  # more than it may take without asking
    ],
)
def test_a_parser_that_crashes_hangs_or_swells_costs_only_the_rest_of_its_file(
    deed, reason, extract, tmp_path, in_workers
):
    table = pa.table({"jpg": list(PHOTOS.values()), "poison": [0] * 4})
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=2)
    in_workers(CAPS + MEETS_POISON.format(deed))
    summary = extract(write(tmp_path / "crawl", {"a.jpg": jpeg(0), "b.parquet": buffer.getvalue(), "c.jpg": jpeg(1)}))
    found = {row["path"]: row["reason"] for row in FeatureStore(summary.store).catalog().to_pylist()}
    if reason:
        assert found.pop("b.parquet").startswith(reason) and summary.to_retry == 1
    assert found == dict.fromkeys(["a.jpg", *(f"b.parquet/{row}" for row in range(2 if reason else 4)), "c.jpg"])


def test_a_large_parser_gives_way_to_a_huge_picture_and_then_goes_on():
    events = []

    def parse():
        try:
            yield 1
            if not guard.has_reserved:
                raise MemoryError
            yield from (2, 3)
        finally:
            events.append("freed")

    unlimited = SimpleNamespace(memory_in_use=int, watching=lambda note, most_bytes: nullcontext())
    guard = ParserGuard(unlimited, lambda pixels: events.append("reserved" if pixels else "released"), cores=2)
    for number in guard(File("crawl", "a.parquet", 0, 0, 0), parse):
        guard.make_room(HUGE_PIXELS + 1 if number == 2 else 1)
        events.append(number)
    assert events == [1, "freed", "reserved", "freed", 2, 3, "freed", "released"]
