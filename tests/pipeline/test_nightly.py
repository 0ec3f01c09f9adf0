"""The examples of docs/nightly.md, run as they are written, with checks of what they leave in the store."""

import glob
import os
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from string import Template

import duckdb
import numpy as np
import pandas
import pytest

from stores import FeatureStore
from stores.keys import content_hash
from stores.upkeep.export import export
from stores.upkeep.status import status
from stores.upkeep.verify import verify
from tests.builders import build_store, keys_in
from tests.docs.pages import PROJECT, shell_commands
from tests.docs.runner import expand, run_pool5
from tests.pipeline.nights import LAYOUTS, Download, write_night
from tests.pipeline.pictures import jpeg


def examples(heading, language):
    """The code blocks of one section of the page."""
    section = (PROJECT / "docs/nightly.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"(?s)```{language}\n(.*?)```", section)


@pytest.fixture
def shell(tmp_path, tiny_weights, monkeypatch):
    """Runs one pool5 command in this process, with tiny networks. Its keyword arguments are shell variables."""
    monkeypatch.chdir(tmp_path)

    def run(command, **variables):
        _, *arguments = expand(Template(command).substitute(variables))
        if arguments[0] == "extract":
            arguments += ["--weights", str(tiny_weights), "--features", "resnet50,tags", "--device", "cpu"]
        run_pool5(arguments)

    return run


def downloads(night):
    """Three new pictures, a repost of last night's under the same key, a placeholder and a dead link."""
    first = 3 * night
    repost = max(0, first - 2)
    placeholder = 50
    pictures = [first, repost, first + 1, None, first + 2, placeholder]
    return [
        Download(f"https://example.org/{night}/{number}.jpg?w=1", f"night {night}, 猫 {number}", picture)
        for number, picture in enumerate(pictures)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_week_is_extracted_exported_joined_and_expired(layout, shell, tmp_path):
    starts = []
    for night in range(7):
        starts.append(datetime.now(UTC).isoformat())
        write_night(tmp_path / f"crawl/night{night}", layout, downloads(night))
        kept = range(max(0, night - 2), night + 1)
        for command in shell_commands(examples("A night", "sh")[0]):
            shell(command, NIGHT=f"night{night}", CUTOFF=starts[kept[0]])
            assert verify("store").problems == []
        shutil.rmtree(tmp_path / f"crawl/night{night}")  # which must not make the next night look like a move
        store = FeatureStore("store")
        assert store.sources() == [f"{tmp_path}/crawl/night{number}" for number in kept]
        seeds = {download.picture for number in kept for download in downloads(number)} - {None}
        pictures = {jpeg(seed) for seed in seeds}
        for name in store.recipes:
            assert sorted(keys_in(store.feature_set(name))) == sorted(map(content_hash, pictures))
    assert [run["stored"] for run in status("store")["runs"]] == [0, 0, 0, 0, 5, 5, 5]

    posts = [download for night in range(7) for download in downloads(night)]
    pandas.DataFrame({"post_id": range(len(posts)), "url": [post.url for post in posts]}).to_csv("posts.csv")
    joined = sorted(duckdb.connect().sql(examples("A night", "sql")[0]).fetchall())
    downloaded = [(number, post.caption) for number, post in enumerate(posts) if post.picture is not None]
    assert [row[:2] for row in joined] == downloaded
    for number, _, tag, vector in joined[-15:]:
        assert tag == store.tags([posts[number].url])[0][0].label
        maps = store.features("resnet50", [content_hash(jpeg(posts[number].picture))])
        np.testing.assert_allclose(vector, maps.astype(np.float32).mean(axis=(0, 1, 2)), rtol=1e-5)
    exported = pandas.read_parquet("exports")
    assert exported["run"].nunique() == 7
    assert (exported["similarity"] == exported["caption"].str.len() / 100).all()


def test_three_shards_merged_equal_one_whole_run(shell, tmp_path):
    for night, layout in enumerate(LAYOUTS):
        write_night(tmp_path / "crawl" / layout, layout, downloads(night), shard_size=2)
    extract_part, merge = shell_commands("".join(examples("A Slurm array", "sh")))
    for number in range(3):
        shell(extract_part, SLURM_ARRAY_TASK_ID=number, SLURM_ARRAY_TASK_COUNT=3)
    shell(merge)
    shell("pool5 extract --images crawl --store whole")

    merged = FeatureStore("store")
    whole = FeatureStore("whole")
    parts = [FeatureStore(path).catalog(["path"]) for path in glob.glob("parts/*")]
    assert all(map(len, parts))
    assert sum(map(len, parts)) == len(whole.catalog())
    rows = [store.catalog().drop_columns(["run", "first_seen"]).sort_by("path") for store in (merged, whole)]
    assert rows[0].to_pylist() == rows[1].to_pylist()
    assert merged.recipes == whole.recipes
    for name in whole.recipes:
        assert sorted(keys_in(merged.feature_set(name))) == sorted(keys_in(whole.feature_set(name)))
    hashes = keys_in(whole.feature_set("tags"))
    np.testing.assert_array_equal(merged.features("resnet50", hashes), whole.features("resnet50", hashes))
    assert verify("store").problems == []
    assert export("night.parquet", "store", run="last").rows == 15


def test_a_spawned_data_loader(tmp_path):
    build_store(tmp_path / "store", [f"{n}.jpg" for n in range(130)], {"resnet50": np.ones((130, 7, 7, 4))})
    (tmp_path / "loader.py").write_text(examples("A PyTorch DataLoader", "python")[0])
    environment = os.environ | {"PYTHONPATH": str(PROJECT)}
    printed = subprocess.check_output([sys.executable, "loader.py"], cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == ["torch.Size([128, 7, 7, 4])", "torch.Size([2, 7, 7, 4])"]
