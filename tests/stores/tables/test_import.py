import json

import numpy as np
import pytest

from stores.errors import DamagedStore, InputError
from stores.tables import bind_images, import_table, imported_table, read_table, reader
from stores.tables.binding import Binder
from stores.tables.imported import pictures_in_tables
from stores.upkeep.remove import remove
from tests.builders import build_store
from tests.stores.builders import overwrite


def crawl(store, source, paths, **options):
    return build_store(store, paths, {"vgg16": np.ones((len(paths), 2, 2, 4))}, source=source, **options)


def posts(*images):
    return [{"post_id": i, "author": "a", "text": "x", "image": image} for i, image in enumerate(images)]


def bound(store, *images, **options):
    return bind_images(read_table("posts", posts(*images)), store, **options).image_hashes


def test_absent_and_set_aside_pictures_are_masked_and_counted(tmp_path):
    store = crawl(tmp_path, "/jan", ["a/1.jpg"], set_aside=["2.jpg"])
    imported = import_table("posts", posts("1.jpg", "a\\1.jpg", "", "2.jpg"), tmp_path)
    assert list(imported.pictures.values()) == [2, 1, 1]
    assert imported_table("posts", tmp_path).image_hashes == [*store.hashes(["1.jpg"]) * 2, None, None]


@pytest.mark.parametrize("has_store", [True, False])
def test_a_picture_never_extracted_names_the_remedies(tmp_path, has_store):
    if has_store:
        crawl(tmp_path, "/jan", ["1.jpg"])
    with pytest.raises(InputError, match=r"row 2: the picture '9.jpg'.*extract.*--missing-images mask"):
        import_table("posts", posts(None, "9.jpg"), tmp_path)
    assert not (tmp_path / "tables").exists()
    assert bound(tmp_path, "9.jpg", missing_images="mask") == [None]


def test_februarys_missing_picture_never_becomes_januarys(tmp_path):
    crawl(tmp_path, "/jan/images", ["1.jpg", "2.jpg"])
    store = crawl(tmp_path, "/feb/images", ["2.jpg"])
    january, february = store.hashes(["jan/images/2.jpg", "feb/images/2.jpg"])
    for reference in ("1.jpg", "images/1.jpg"):
        with pytest.raises(InputError, match="several sources"):
            bound(tmp_path, reference, missing_images="mask")
    with pytest.raises(InputError, match=r"(?s)row 2: '2.jpg' matches different images.*/jan/images/2.jpg"):
        bound(tmp_path, None, "2.jpg")
    with pytest.raises(InputError, match="Nothing was extracted from /mar"):
        bound(tmp_path, "1.jpg", images_root="/mar", missing_images="mask")
    assert bound(tmp_path, "1.jpg", "2.jpg", images_root="/feb/images", missing_images="mask") == [None, february]
    assert bound(tmp_path, "jan/images/2.jpg", february) == [january, february]


def test_a_second_source_breaks_no_reference_that_was_unambiguous(tmp_path):
    store = crawl(tmp_path, "/jan", ["0001.jpg", "cats/0002.jpg", "logo.png"])
    before = bound(tmp_path, "0001.jpg", "cats/0002.jpg")
    crawl(tmp_path, "/drafts", ["0500.jpg", "logo.png"])
    assert bound(tmp_path, "0001.jpg", "cats/0002.jpg") == before
    assert bound(tmp_path, "0500.jpg") == store.hashes(["0500.jpg"])
    with pytest.raises(InputError, match=r"row 2: .*several sources.*'0001.jpg'"):
        bound(tmp_path, "0500.jpg", "0001.jpg", missing_images="mask")


def test_a_counter_that_starts_again_is_noticed_among_many_names(tmp_path):
    crawl(tmp_path, "/jan", [f"{number}.jpg" for number in range(2000)])
    crawl(tmp_path, "/feb", ["9.jpg"])
    with pytest.raises(InputError, match=r"names such as '9\.jpg' for different pictures"):
        bound(tmp_path, "1500.jpg")


def test_all_parts_of_a_dump_are_bound_within_one_source(tmp_path):
    crawl(tmp_path, "/jan", ["1.jpg"])
    crawl(tmp_path, "/feb", ["2.jpg"])
    binder = Binder(tmp_path, None, "error")
    binder.bind(read_table("posts", posts("2.jpg")))
    with pytest.raises(InputError, match="several sources"):
        binder.bind(read_table("posts", posts("1.jpg")))


@pytest.mark.parametrize(
    "cell", ["1.jpg|2.jpg", " 1.jpg | 2.jpg|1.jpg|", ["1.jpg", None, "2.jpg", "3.jpg"], '["1.jpg", "2.jpg"]']
)
def test_a_row_may_have_several_pictures(tmp_path, cell):
    hashes = crawl(tmp_path, "/jan", ["1.jpg", "2.jpg"], set_aside=["3.jpg"]).hashes(["1.jpg", "2.jpg"])
    assert bound(tmp_path, cell, [], "[]", "|") == ["|".join(hashes), None, None, None]


def test_a_name_with_a_bar_is_one_picture_and_each_of_several_must_exist(tmp_path):
    store = crawl(tmp_path, "/jan", ["a|b.jpg", "1.jpg"])
    assert bound(tmp_path, "a|b.jpg") == store.hashes(["a|b.jpg"])
    with pytest.raises(InputError, match=r"the picture '9\.jpg' was never"):
        bound(tmp_path, "1.jpg|9.jpg")
    assert bound(tmp_path, "9.jpg|1.jpg", missing_images="mask") == store.hashes(["1.jpg"])


def test_remove_and_forget_see_every_picture_of_a_row(tmp_path):
    names = ["1.jpg", "2.jpg", "3.jpg"]
    one, two, three = crawl(tmp_path, "/jan", names).hashes(names)
    import_table("posts", posts(names), tmp_path)
    assert np.concatenate([*pictures_in_tables(tmp_path)]).astype(str).tolist() == [one, two, three]
    remove(["2.jpg"], tmp_path)
    assert imported_table("posts", tmp_path).image_hashes == [f"{one}|{three}"]


def test_a_tweet_needs_only_its_first_picture(tmp_path):
    media = [{"media_url": f"/{name}.jpg"} for name in "ABC"]
    tweet = {"id": 1, "text": "x", "user": {"screen_name": "a"}, "extended_entities": {"media": media}}
    (tmp_path / "t.jsonl").write_text(json.dumps(tweet))
    store = crawl(tmp_path / "store", "/media", ["A.jpg", "C.jpg"])
    import_table("posts", tmp_path / "t.jsonl", store.root, format="twitter")
    assert imported_table("posts", store.root).image_hashes == ["|".join(store.hashes(["A.jpg", "C.jpg"]))]


def test_nested_sources_do_not_lend_each_other_pictures(tmp_path):
    crawl(tmp_path, "/crawl", ["1.jpg", "3.jpg"])
    store = crawl(tmp_path, "/crawl/feb", ["2.jpg", "3.jpg"])
    one, two, outer, inner = store.hashes(["1.jpg", "2.jpg", "crawl/3.jpg", "feb/3.jpg"])
    names = ("1.jpg", "2.jpg", "3.jpg")
    for name in names[:2]:
        with pytest.raises(InputError, match=r"(?s)several sources.*/crawl/feb"):
            bound(tmp_path, name)
    assert bound(tmp_path, *names, images_root="/crawl/feb", missing_images="mask") == [None, two, inner]
    assert bound(tmp_path, *names, images_root="/crawl", missing_images="mask") == [one, None, outer]
    assert bound(tmp_path, "feb/2.jpg", images_root="/crawl") == [two]
    crawl(tmp_path, "/crawl", ["feb/2.jpg"])
    assert bound(tmp_path, "2.jpg", images_root="/crawl") == [two]
    assert bound(tmp_path, "crawl/1.jpg", "feb/2.jpg") == [one, two]


def test_the_hash_of_an_overwritten_file_binds_until_it_is_removed(tmp_path):
    store = crawl(tmp_path, "/jan", ["1.jpg"])
    crawl(tmp_path, "/feb", ["2.jpg"])
    (old,) = store.hashes(["1.jpg"])
    overwrite(store, "/jan", "1.jpg", b"new")
    assert bound(tmp_path, old) == bound(tmp_path, old, images_root="/jan") == [old]
    with pytest.raises(InputError, match="never extracted"):
        bound(tmp_path, "0" * 32)
    remove([old], tmp_path)
    assert bound(tmp_path, old) == [None]


def test_a_later_crawl_changes_no_import_and_a_removal_masks(tmp_path):
    hashes = crawl(tmp_path, "/jan", ["1.jpg", "2.jpg"]).hashes(["1.jpg", "2.jpg"])
    import_table("posts", posts("1.jpg", "2.jpg"), tmp_path)
    crawl(tmp_path, "/feb", ["1.jpg"])
    assert imported_table("posts", tmp_path).image_hashes == hashes
    remove(["2.jpg"], tmp_path)
    assert imported_table("posts", tmp_path).image_hashes == [hashes[0], None]


def test_an_import_replaces_rows_with_the_same_id(tmp_path):
    import_table("questions", [{"question_id": i, "text": "old"} for i in (1, 2)], tmp_path)
    result = import_table("questions", [{"question_id": i, "text": "new", "categories": "A"} for i in (2, 3)], tmp_path)
    table = imported_table("questions", tmp_path)
    assert (result.replaced, result.total) == (1, 3)
    assert (table.ids, table["text"], table["categories"]) == (list("123"), ["old", "new", "new"], [[], ["A"], ["A"]])
    assert import_table("questions", [{"question_id": 9, "text": ""}], tmp_path, replace=True).replaced == 3
    assert imported_table("questions", tmp_path).ids == ["9"]


def pair(possessee, start=None, text="My bike, my hat, my old bike", post_id=1, **labels):
    return {"post_id": post_id, "text": text, "possessee": possessee, "start": start, **labels}


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        (pair("bike", 3), pair("bike"), False),
        (pair("bike"), pair("bike", 3), False),
        (pair("bike", 3), pair("Bike", 3), False),
        (pair("bike", 4), pair("bike", 3), False),  # a wrong start, corrected
        (pair("bike", 3), pair("bike", 10, "I sold my bike"), False),
        (pair("hat"), pair("bike", 10, "I sold my bike"), False),
        (pair(None), pair("bike"), False),
        (pair("hat"), pair("bike"), True),
        (pair("bike", 24), pair("bike"), True),
        (pair("bike"), pair(None), True),
        (pair("bike"), pair("bike", post_id=2), True),
    ],
)
def test_a_pair_replaces_only_what_it_corrects(tmp_path, old, new, stays):
    import_table("pairs", [old | {"existence": "yes"}], tmp_path)
    assert import_table("pairs", [new | {"existence": "never"}], tmp_path).replaced == (not stays)
    assert imported_table("pairs", tmp_path)["existence"] == ["yes"] * stays + ["never"]


def test_one_mention_twice_in_a_file_is_a_duplicate():
    with pytest.raises(InputError, match="row 2: duplicate post_id '1', possessee 'bike', start 3"):
        read_table("pairs", [pair("bike", 3), pair("Bike")])


@pytest.mark.parametrize("harm", [lambda data: data[:-20], lambda data: data.replace(b"precious", b"precioux", 2)])
def test_a_damaged_table_is_mended_by_replacing_it(tmp_path, harm):
    import_table("questions", [{"question_id": 1, "text": "precious"}], tmp_path)
    path = tmp_path / "tables/questions.parquet"
    path.write_bytes(harm(path.read_bytes()))
    rows = [{"question_id": 2, "text": "new"}]
    for use in (lambda: imported_table("questions", tmp_path), lambda: import_table("questions", rows, tmp_path)):
        with pytest.raises(DamagedStore, match="pool5 import questions FILE --replace"):
            use()
    import_table("questions", rows, tmp_path, replace=True)
    assert imported_table("questions", tmp_path).ids == ["2"]


def test_twitter_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "PART_ROWS", 2)
    old = {"id": 1, "id_str": "1", "created_at": "Wed Jan 31 12:00:00 +0000 2024", "user": {"screen_name": "Ann"}}
    extended = {
        "full_text": "Tea &amp; cake @Bob \ud83d",
        "entities": {"user_mentions": [{"screen_name": "Bob"}]},
        "extended_entities": {"media": [{"media_url_https": "https://pbs.twimg.com/media/A.jpg"}]},
    }
    new = {"author_id": "7", "created_at": "2024-01-31T12:00:00.000Z"}
    page = {
        "data": [
            new | {"id": "3", "text": "hi @Cy", "attachments": {"media_keys": ["k"]}},
            new | {"id": "4", "text": "x", "referenced_tweets": [{"type": "retweeted", "id": "1"}]},
        ],
        "includes": {
            "users": [{"id": "7", "username": "Dee"}],
            "media": [{"media_key": "k", "url": "https://pbs.twimg.com/media/B?format=png&name=large"}],
        },
    }
    lines = [
        old | {"text": "Tea…", "extended_tweet": extended},
        old | {"id_str": "2", "text": "RT @x: y", "retweeted_status": {"id": 0}},
        {"delete": {"status": {"id": 5}}},
        page,
        page,
        {"meta": {"result_count": 0}},
        new | {"id": "5", "text": "flat", "author": {"username": "Eve"}},
    ]
    path = tmp_path / "tweets.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    crawl(tmp_path / "store", "/media", ["A.jpg", "B.png"])
    import_table("posts", path, tmp_path / "store", format="twitter")
    for table in (read_table("posts", path, "twitter"), imported_table("posts", tmp_path / "store")):
        assert list(zip(table.ids, table["author"], table["mentions"], table["image"], strict=True)) == [
            ("1", "ann", ["bob"], "A.jpg"),
            ("3", "dee", ["cy"], "B.png"),
            ("5", "eve", [], None),
        ]
        assert table["text"][0].startswith("Tea & cake")
        assert len(set(table.times)) == 1

    path.write_text(json.dumps({"data": [new | {"id": "6", "text": "no includes"}]}))
    with pytest.raises(InputError, match=r"line 1: .*expansions=author_id"):
        read_table("posts", path, "twitter")
