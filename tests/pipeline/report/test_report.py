"""The report, and with it `search` and `tag`, on a store that `extract` made with the real SigLIP."""

import base64
import io
import shutil
import tarfile
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from skimage import data

from pipeline import extract
from pipeline.report import report
from pipeline.report.cards import heat_map, with_depth
from pipeline.retag import retag
from pipeline.search import search
from stores import FeatureStore, InputError, manifest
from stores.upkeep.remove import remove
from tests.builders import build_store

MARKUP = '"><img src=x onerror=alert(1)><b>{{ 7*7 }}&amp;.jpg'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())
        self.pictures = {attributes["alt"]: attributes["src"] for tag, attributes in self.elements if tag == "img"}

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.pieces.append(text)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explore")
    (crawl := folder / "crawl").mkdir()
    Image.fromarray(data.chelsea()).save(crawl / MARKUP, progressive=True, comment="private note")
    Image.fromarray(data.coffee()).save(crawl / "coffee.png")
    Image.fromarray(data.rocket()).save(folder / "rocket.jpg")
    with tarfile.open(crawl / "more.tar", "w") as archive:
        archive.add(folder / "rocket.jpg", "rocket.jpg")
    for number in range(3):
        Image.new("RGB", (40, 30), "gray").save(crawl / f"unavailable{number}.jpg")
    (crawl / "<i>cut.jpg").write_bytes((folder / "rocket.jpg").read_bytes()[:5000])
    extract(images=[crawl], store=folder / "store", features="resnet18,tags", device="cpu")
    return folder


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original / "store", tmp_path / "store")


def test_page_has_the_facts(store, tmp_path):
    page = Page(report(store, tmp_path / "r.html"))
    for fact in (
        "7 files seen 6 stored 4 distinct images 1 set aside",
        "truncated 1 <i>cut.jpg",
        "JPEG 5 83.3% PNG 1 16.7%",
        "20.0% of the JPEGs are progressive",
        "under 64 px 3 50.0%",
        "3 files, 50.0% of those stored",
        "cat 1 25.0%",
    ):
        assert fact in page.text
    assert {MARKUP, "coffee.png", "more.tar/rocket.jpg", "Activation map"} <= set(page.pictures)


def test_page_is_self_contained_and_names_stay_text(store, tmp_path):
    page = Page(report(store, tmp_path / "r.html"))
    assert MARKUP in page.text
    for tag, attributes in page.elements:
        assert tag not in ("script", "link", "a") and "onerror" not in attributes
        assert attributes.get("src", "data:image/jpeg;").startswith("data:image/jpeg;")
    thumbnail = base64.b64decode(page.pictures[MARKUP].partition(",")[2])
    assert Image.open(io.BytesIO(thumbnail)).size == (280, 186) and b"private note" not in thumbnail


def test_a_removed_image_is_not_shown(store, tmp_path):
    remove(["coffee.png"], store)
    page = Page(report(store, tmp_path / "r.html"))
    assert MARKUP in page.pictures and "coffee.png" not in page.pictures


def test_an_overwritten_or_missing_file_gets_no_thumbnail(tmp_path):
    (crawl := tmp_path / "crawl").mkdir()
    for name, colour in (("gone", "red"), ("changed", "blue"), ("copy1", "green"), ("copy2", "green")):
        Image.new("RGB", (8, 8), colour).save(crawl / f"{name}.bmp")
    extract(images=[crawl], store=tmp_path / "store", features="resnet18", dtype="uint8", device="cpu")
    (crawl / "gone.bmp").replace(crawl / "changed.bmp")
    (crawl / "copy1.bmp").unlink()
    page = Page(report(tmp_path / "store", tmp_path / "r.html"))
    assert page.text.count("The file has gone") == 2 and set(page.pictures) == {"Activation map", "copy2.bmp"}


def test_a_source_that_cannot_be_opened_costs_only_its_thumbnails(tmp_path):
    build_store(tmp_path / "store", ["a.jpg"], source="nosuchscheme://crawl")
    assert "cannot be reached" in Page(report(tmp_path / "store", tmp_path / "r.html")).text


def test_an_empty_store_has_a_page(tmp_path):
    manifest.create(tmp_path / "store")
    assert "0 files seen" in Page(report(tmp_path / "store", tmp_path / "new" / "r.html")).text


def test_out_cannot_overwrite_the_store(store):
    with pytest.raises(InputError, match="Name an HTML file"):
        report(store, store / "store.json")


def test_depth_counts_the_earlier_members_of_the_same_archive():
    archives = ["a.tar", None, "b.tar", "a.tar", None, "a.tar", "a.tar"]
    table = pa.table({"source": [*"xxxxxyx"], "archive": archives, "size": [1, 2, 4, 8, 16, 32, None]})
    assert with_depth(table)["depth"].to_pylist() == [0, 0, 0, 1, 0, 0, 9]


def test_heat_is_where_the_features_are():
    features = np.zeros((7, 7, 4), np.float16)
    features[1, 5] = 300  # its square overflows float16
    heat = np.asarray(heat_map(features, Image.new("RGB", (140, 70))).convert("L"))
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert (row // 10, column // 20) == (1, 5)


def test_default_tags_name_the_main_thing(store):
    cat, rocket, coffee = FeatureStore(store).tags([MARKUP, "rocket.jpg", "coffee.png"])
    assert (cat[0].label, cat[0].mid, coffee[0].label) == ("cat", "/m/01yrx", "coffee")
    assert "rocket" in [tag.label for tag in rocket[:3]]


def test_search_by_text_and_by_file(original, store, tmp_path):
    assert search(store, "a cup of espresso")[0].path.endswith("coffee.png")
    assert search(store, like=original / "rocket.jpg")[0].path.endswith("more.tar/rocket.jpg")
    Image.fromarray(data.chelsea()[20:, ::-1]).save(tmp_path / "unseen.webp")
    assert search(store, like=tmp_path / "unseen.webp")[0].path.endswith(MARKUP)


def test_own_tags_reach_the_report_and_later_crawls(store, tmp_path):
    (tmp_path / "topics.csv").write_text("label,phrase\n<u>pets,pet\ndrinks,\nspace flight,\n")
    retag(store, tmp_path / "topics.csv")
    assert "<u>pets" in Page(report(store, tmp_path / "r.html")).text
    (crawl := tmp_path / "later").mkdir()
    Image.fromarray(data.astronaut()).save(crawl / "new.jpg")
    extract(images=[crawl], store=store, device="cpu")
    tags = FeatureStore(store).tags([MARKUP, "coffee.png", "new.jpg"], "tags-topics")
    assert [row[0].label for row in tags] == ["<u>pets", "drinks", "space flight"]
