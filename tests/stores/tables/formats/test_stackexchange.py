import tracemalloc
from xml.sax.saxutils import quoteattr

import pytest

from stores.errors import InputError
from stores.tables import read_table
from stores.tables.formats import stackexchange
from stores.tables.formats.stackexchange import read_stackexchange


def dump(path, posts):
    rows = ("<row " + " ".join(f"{k}={quoteattr(str(v))}" for k, v in post.items()) + " />\n" for post in posts)
    path.write_text(f'<?xml version="1.0" encoding="utf-8"?>\n<posts>\n{"".join(rows)}</posts>', encoding="utf-8-sig")
    return path


def test_questions_get_their_tags_answerers_and_picture(tmp_path):
    body = '<p>Größe?</p><a href="https://a.example/big.png"><img alt="x" src="https://a.example/b/c.png?s=1"></a>'
    asked = {"Title": "A & B", "OwnerUserId": 7, "CreationDate": "2014-01-21T20:26:05.383"}
    posts = [
        {"Id": 1, "PostTypeId": 2, "ParentId": 2, "OwnerUserId": 9},  # merged in from an older question
        {"Id": 2, "PostTypeId": 1, "Body": body, "Tags": "<c++><.net>", **asked},
        {"Id": 3, "PostTypeId": 2, "ParentId": 2, "OwnerUserId": 8},
        {"Id": 4, "PostTypeId": 2, "ParentId": 2, "OwnerUserId": 9},
        {"Id": 5, "PostTypeId": 2, "ParentId": 2, "OwnerDisplayName": "deleted"},
        {"Id": 6, "PostTypeId": 4, "Body": "a tag's wiki"},
        {"Id": 7, "PostTypeId": 1, "Tags": "|ale|lager|"},
    ]
    table = read_table("questions", dump(tmp_path / "Posts.xml", posts), "stackexchange")
    assert table.ids == ["2", "7"]
    assert table["categories"] == [["c++", ".net"], ["ale", "lager"]]
    assert table["answerers"] == [["9", "8"], []]
    assert (table["image"], table["author"]) == (["c.png", None], ["7", None])
    assert (table["title"], table["text"]) == (["A & B", ""], [body, ""])
    assert table.times[0] == 1_390_335_965_383_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<posts><row Id="1" PostTypeId="1" /><row Id="2', "cut short"),
        ("7z\0\0", "not XML"),
        ('<users>\n<row Id="1" Reputation="5" /></users>', "line 2: a row has no Id or PostTypeId"),
        ("<posts />", "no questions"),
        ('<!DOCTYPE posts [<!ENTITY a "aaaa">]><posts />', "DOCTYPE"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "Posts.xml").write_text(text)
    with pytest.raises(InputError, match=message):
        list(read_stackexchange(tmp_path / "Posts.xml"))


def test_memory_does_not_grow_with_the_dump(tmp_path):
    path = dump(tmp_path / "Posts.xml", ({"Id": i, "PostTypeId": 1, "Body": "x" * 10_000} for i in range(3000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_stackexchange(path)) == 3000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize("chunk", [7, 10_000])
def test_forbidden_characters_and_deleted_posts_are_dropped(tmp_path, monkeypatch, encoding, chunk):
    monkeypatch.setattr(stackexchange, "CHUNK_CHARACTERS", chunk)
    body = "a&#x0E;&#11;&#x0;&#xFFFF;&#xD83D;&#x110000;\x0eb&#xA;é&#x1F600;&amp;#x0E;"
    rows = [
        f'Id="1" PostTypeId="1" Body="{body}"',
        'Id="2" PostTypeId="2" ParentId="1" OwnerUserId="6" Body="&#x1B;"',
        'Id="3" PostTypeId="1" DeletionDate="2020-01-06T10:00:00" Tags="|a|"',
        'Id="4" PostTypeId="2" ParentId="1" OwnerUserId="7" DeletionDate="2020-01-06T10:00:00"',
    ]
    head = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>'
    (tmp_path / "Posts.xml").write_text(f"{head}<posts>{''.join(f'<row {row} />' for row in rows)}</posts>", encoding)
    table = read_table("questions", tmp_path / "Posts.xml", "stackexchange")
    assert (table.ids, table["text"], table["answerers"]) == (["1"], ["ab\né😀&#x0E;"], [["6"]])
