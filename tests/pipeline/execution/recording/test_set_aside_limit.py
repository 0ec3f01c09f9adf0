"""`--max-set-aside`: a run with too many bad files fails, and so do its retries."""

import errno
import json

import pytest

from pipeline import TooManySetAside
from tests.pipeline.helpers import command
from tests.pipeline.pictures import jpeg, write


def test_a_bad_night_keeps_its_good_files_and_exits_1(extract, crawl, tiny_weights):
    store = extract(crawl).store
    write(crawl, {"a.jpg": b"<html>", "b.jpg": b"<html>", "c.jpg": jpeg(9), "c.json": b"{}"})
    result = command(
        "extract", "--images", crawl, "--store", store, "--weights", tiny_weights, "--device", "cpu", "--json"
    )
    counts = json.loads(result.stdout)
    assert result.exit_code == 1 and "2 of the 3 new files" in result.stderr
    assert "Device: CPU (as asked)" in result.stderr
    assert [counts[key] for key in ("seen", "stored", "set_aside", "ignored", "computed")] == [10, 7, 2, 1, 1]
    assert json.loads(command("status", "--store", store, "--json").stdout)["reasons"] == {"not an image": 2}
    write(crawl, {"d.jpg": b""})
    assert extract(crawl, max_set_aside=1).new_set_aside == 1


@pytest.mark.parametrize("remedy", ["mend", "delete", "accept"])
def test_a_bad_night_stays_red_until_it_is_mended_or_accepted(remedy, extract, crawl):
    extract(crawl)
    write(crawl, {"a.jpg": b"<html>", "b.jpg": b"<html>", "c.jpg": jpeg(0)})
    with pytest.raises(TooManySetAside, match="2 of the 3 new files"):
        extract(crawl)
    assert extract(crawl / "0.jpg").stored == 1  # a run that does not name them is not to blame
    write(crawl, {f"good {number}.jpg": jpeg(0) for number in range(9)})
    with pytest.raises(TooManySetAside, match="2 of the 3 files that an earlier run found new"):
        extract(crawl)
    if remedy == "mend":
        write(crawl, {"a.jpg": jpeg(1)})
    elif remedy == "delete":
        (crawl / "a.jpg").unlink()
    else:
        extract(crawl, max_set_aside=0.7)
    assert extract(crawl).set_aside == (2 if remedy == "accept" else 1)
    assert not list(crawl.parent.glob("store/.unaccepted/*"))


def test_a_bad_night_that_was_cut_short_is_red_when_it_is_finished(extract, crawl, monkeypatch):
    write(crawl, {f"bad {number}.jpg": b"" for number in range(7)})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.execution.progress.Progress.finish", lambda *arguments: 1 / 0)
        extract(crawl)
    with pytest.raises(TooManySetAside, match="7 of the 13"):
        extract(crawl)


def test_files_that_cannot_be_read_keep_the_run_red_until_they_can(extract, crawl, failing_open):
    extract(crawl)
    write(crawl, {f"{number} new.jpg": jpeg(number) for number in range(2)})
    failing_open("new.jpg", errno.EACCES)
    for _ in range(2):
        with pytest.raises(TooManySetAside, match="2 of the 2"):
            extract(crawl)
    failing_open("no file", errno.EACCES)
    assert extract(crawl).stored == 8


def test_a_crawl_with_nothing_good_fails_every_time(extract, tmp_path):
    crawl = write(tmp_path / "crawl", {"a.jpg": b""})
    for _ in range(2):
        with pytest.raises(TooManySetAside):
            extract(crawl)
