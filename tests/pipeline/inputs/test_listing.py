"""The listing on disk, and the parts that `--shard` selects."""

import random

import pyarrow as pa
import pytest

from pipeline.execution import contents
from pipeline.execution.plan import plan
from pipeline.inputs import listing
from pipeline.inputs.listing import Listing, Part
from stores import InputError
from stores.keys import content_hash


def listing_of(paths, part=None):
    found = Listing(part)
    for number, path in enumerate(paths):
        found.add("/crawl", path, size=number)
    found.flush()
    return found


@pytest.mark.parametrize("seed", range(5))
def test_each_file_comes_once_and_with_its_sidecars(seed, monkeypatch):
    monkeypatch.setattr(listing, "BATCH_FILES", 20)
    monkeypatch.setattr(listing, "PIECE_FILES", 3)
    chance = random.Random(seed)
    paths = [
        f"{chance.choice('aé/')}{chance.randrange(40)}.{chance.choice(['jpg', 'json', 'txt'])}" for _ in range(300)
    ]
    batches = list(listing_of(paths))
    rows = pa.concat_tables(batches).to_pylist()
    assert len(batches) > 3 and len(rows) == len(set(paths))
    assert all(row["size"] == paths.index(row["path"]) for row in rows)
    stems = [{file.path.split(".")[0] for file in task.files} for task in plan(None, batches, ["x"], ()).tasks(2)]
    assert sum(map(len, stems)) == len(set().union(*stems)) and len(stems) > 20


def test_parts_are_disjoint_even_and_stable():
    def parts(paths):
        return [{p for files in listing_of(paths, Part(n, 4)) for p in files["path"].to_pylist()} for n in range(4)]

    loose = [f"{number * 100}.{suffix}" for number in range(400) for suffix in ("jpg", "json")]
    before, after = parts(loose[:500]), parts(loose)
    assert sorted(path for part in after for path in part) == sorted(loose)
    assert all(old < new and 150 < len(new) < 250 for old, new in zip(before, after, strict=True))
    assert all(path.replace("jpg", "json") in part for part in after for path in part)
    for pattern in "{:05d}.tar", "v2/train-{:05d}-of-00008.parquet", "part{}.tar.bz2":
        assert list(map(len, parts([pattern.format(number) for number in range(8)]))) == [2] * 4
    # Stores that were filled by an earlier release must get the same files.
    assert list(map(sorted, parts(["a.jpg", "b.jpg", "c.jpg", "00007.tar"]))) == [
        ["00007.tar"],
        [],
        ["a.jpg"],
        ["b.jpg", "c.jpg"],
    ]


@pytest.mark.parametrize("text", ["3/3", "1", "-1/2", "0/0", "a/b", "/4"])
def test_a_bad_part_is_refused(text):
    with pytest.raises(InputError, match="counts from 0"):
        Part.parse(text)


def test_claims_agree_with_a_dictionary(monkeypatch):
    monkeypatch.setattr(contents, "RECENT_CLAIMS", 7)
    chance, claims, owners = random.Random(0), contents.Claims(), {}
    for task in range(60):
        hashes = [content_hash(b"%d" % chance.randrange(150)) for _ in range(5)]
        assert claims(task, hashes) == [owners.setdefault(key, task) for key in hashes]
