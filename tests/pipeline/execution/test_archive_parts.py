"""An archive that is cut into parts gives the rows that it gives whole."""

import random
import tarfile

import pytest

from pipeline.execution import archive_parts, local
from pipeline.execution.recording import archive_rows
from pipeline.execution.worker import Worker
from pipeline.inputs import read
from pipeline.inputs.archives.member import whole_archive
from pipeline.items import File, Refusal, Span, to_table
from stores import FeatureStore, catalog
from stores.upkeep.verify import verify
from tests.pipeline.inputs.archives.test_tars import STARTS, TAR, zeroed
from tests.pipeline.inputs.test_inputs import parquet, tar, zipped
from tests.pipeline.pictures import jpeg, write

PHOTOS = {f"{'long/' * 30 * (n % 2)}{n}.jpg": jpeg(n % 20) for n in range(24)}
LINKS = [("link.jpg", tarfile.LNKTYPE, "0.jpg"), ("chain.jpg", tarfile.SYMTYPE, "link.jpg")]
ARCHIVES = {
    "a.tar": tar(PHOTOS) + tar({"0.jpg": jpeg(30), "in.tar": tar(PHOTOS)}, links=LINKS),
    "cut.tar": tar(PHOTOS)[:100_000],
    "zeros.tar": zeroed(zeroed(TAR, STARTS[2], STARTS[5]), STARTS[8], len(TAR)),
    "lists.parquet": parquet(images=[[data] * (number % 3) for number, data in enumerate(PHOTOS.values())]),
    "log.parquet": parquet(key=list(PHOTOS), status=["success", "failed_to_download"] * 12, error_message=[""] * 24),
    "a.zip": zipped(PHOTOS),
    "a.parquet": parquet(key=[*PHOTOS, "0.jpg"], jpg=[*PHOTOS.values(), jpeg(30)]),
    "one group.parquet": parquet(row_group_size=100, jpg=list(PHOTOS.values())),
}


@pytest.fixture
def small_parts(monkeypatch):
    """The tasks of the next runs, whose archives are cut every few pictures."""
    tasks, real = [], Worker.run
    monkeypatch.setattr(archive_parts, "ARCHIVED_IMAGE_BYTES", 100)
    monkeypatch.setattr(local, "FEWEST_TASK_IMAGES", 1)
    monkeypatch.setattr(Worker, "run", lambda self, task: tasks.append(task) or real(self, task))
    return tasks


@pytest.mark.parametrize("name", ARCHIVES)
def test_the_spans_of_any_cuts_add_up_to_the_whole(name, tmp_path):
    file = File(str(write(tmp_path, {name: ARCHIVES[name]})), name, len(ARCHIVES[name]), 0, 0)

    def items(*spans):
        return [(i.path, i.content_hash, i.reason) for span in spans for i in read.read([file._replace(span=span)])]

    for size in (1, *random.Random(0).sample(range(file.size // 200, file.size // 10), 5)):
        cuts = list(read.cuts(file, size))
        assert cuts and items(*map(Span, [0, *cuts], [*cuts, None])) == items(Span())


@pytest.mark.parametrize("name", ["a.tar", "cut.tar", "a.parquet"])
def test_repeated_names_links_and_damage_are_as_in_the_whole_archive(name, extract, tmp_path, request):
    crawl = write(tmp_path / "crawl", {name: ARCHIVES[name]})
    columns = [name for name in catalog.SCHEMA.names if name not in ("run", "first_seen")]
    whole = FeatureStore(extract(crawl, store=tmp_path / "whole").store).catalog(columns)
    tasks = request.getfixturevalue("small_parts")
    summary = extract(crawl)
    assert len(tasks) >= 4 and FeatureStore(summary.store).catalog(columns).equals(whole)
    assert name == "cut.tar" or f"{name}/#2/0.jpg" in whole["path"].to_pylist()
    assert verify(summary.store).problems == []


def test_the_gravest_of_an_archives_complaints_is_kept():
    file = File("crawl", "a.tar", 0, 0, 0)
    refusals = [Refusal("sidecar", "ignored"), Refusal("truncated"), Refusal("could not be read", retry=True)]
    for count in (2, 3):
        rows = archive_rows.resolve_names_and_links(
            to_table([whole_archive(file, refusal) for refusal in refusals[:count]])
        )
        assert rows["reason"].to_pylist() == [str(refusals[count - 1])]


def test_an_archive_with_a_part_that_could_not_be_read_is_read_again(extract, tmp_path, small_parts, in_workers):
    crawl = write(tmp_path / "crawl", {"a.tar": tar({"old.jpg": jpeg(50)})})
    extract(crawl)
    write(crawl, {"a.tar": tar(PHOTOS)})
    in_workers("""
        from pipeline.inputs import read
        def fail(file, real=read._open):
            if 0 < file.span.start < 80_000:
                raise OSError(5, "Input/output error")
            return real(file)
        read._open = fail
    """)
    assert extract(crawl).to_retry == 1
    in_workers("")
    summary = extract(crawl)
    assert (summary.stored, summary.set_aside) == (24, 0)
