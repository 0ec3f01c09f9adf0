"""Files that cannot be read, or that have gone."""

import errno

import pytest

from stores import FeatureStore
from stores.upkeep.remove import remove
from tests.pipeline.helpers import outcomes
from tests.pipeline.pictures import write


def test_an_unreadable_file_is_tried_again_and_keeps_the_row_it_had(extract, crawl, failing_open):
    failing_open("3.jpg", errno.EACCES)
    summary = extract(crawl)
    assert outcomes(summary.store)["3.jpg"] == ("set_aside", "could not be read")
    assert extract(crawl).to_retry == 1
    failing_open("no file", errno.EACCES)
    assert extract(crawl).computed == 1
    failing_open("3.jpg", errno.EIO)
    assert extract(crawl, features="vgg16").to_retry == 1
    assert outcomes(summary.store)["3.jpg"] == ("stored", "")


def test_what_a_path_once_held_can_be_removed_after_the_path_has_gone(extract, crawl, failing_open):
    store = extract(crawl).store
    for content in (b"broken", b"broken again"):
        write(crawl, {"3.jpg": content})
        failing_open("3.jpg" if b"again" in content else "no file", errno.EIO)
        extract(crawl, max_set_aside=1)
    (crawl / "3.jpg").unlink()
    assert extract(crawl).to_retry == 0
    remove(["3.jpg"], store)
    assert len(FeatureStore(store).arrays("resnet50")) == 5


def test_a_fault_of_the_machine_is_not_blamed_on_a_file(extract, crawl, tmp_path, failing_open):
    failing_open("3.jpg", errno.EMFILE)
    with pytest.raises(OSError, match="Too many open files"):
        extract(crawl)
    assert "3.jpg" not in outcomes(tmp_path / "store")


def test_a_listed_file_that_has_gone_keeps_its_features(extract, crawl):
    (listing := crawl / "list.txt").write_text("0.jpg\n1.jpg\nnever.jpg\n2.jpg")
    extract(listing)
    (crawl / "0.jpg").unlink()
    summary = extract(listing)
    assert (summary.set_aside, summary.new_set_aside) == (2, 0)
    assert FeatureStore(summary.store).features("resnet50", ["0.jpg"]).any()
