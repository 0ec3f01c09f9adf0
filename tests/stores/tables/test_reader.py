import csv
import gzip
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stores.errors import InputError
from stores.tables import cells, read_table, write_rows
from stores.tables.mentions import handles

CLEAN = (
    'post_id,author,created_at,text,mentions\n007,Ann,2024-01-31T10:00:00Z,"Hi, ""you""\nthere",@Bob|cy\n8,bob,,x,\n'
)
ROWS = [
    {
        "post_id": "007",
        "author": "ann",
        "text": 'Hi, "you"\nthere',
        "created_at": datetime(2024, 1, 31, 10, tzinfo=UTC),
        "mentions": ["bob", "cy"],
    },
    {"post_id": "8", "author": "bob", "text": "x", "created_at": None, "mentions": []},
]


def separated(mark):
    return CLEAN.replace(",", mark).replace(f"Hi{mark}", "Hi,")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        separated(";"),
        separated("\t"),
        separated(", "),
        CLEAN.replace("@Bob|cy", "\u202a@Bob\u202c|cy."),
        "sep=;\n" + separated(";"),
        "My posts, with their text\n\n" + CLEAN + ",,,,\n\n",
        CLEAN.replace("post_id,author", "Post ID, AUTHOR"),
        CLEAN.replace("8,bob,,x,", "post_id,author,created_at,text,mentions\n8.0,@Bob ,NA,x,NaN"),
        CLEAN.replace("@Bob|cy", "\"['bob', 'cy']\""),
        CLEAN.replace("@Bob|cy", "['bob' 'cy']"),
    ],
)
def test_a_csv_as_people_save_it(read, content):
    assert read(content).arrow.to_pylist() == ROWS


def test_every_format_gives_the_same_table(read, tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "t.parquet")
    tables = [
        read(frame.to_json(orient="records", lines=True, date_format="iso"), "t.jsonl"),
        read(frame.to_json(orient="records", indent=2, date_format="iso"), "t.json"),
        read(gzip.compress(CLEAN.encode()), "T.CSV.GZ"),
        *(read_table("posts", source) for source in (tmp_path / "t.parquet", frame, ROWS)),
    ]
    assert [table.arrow.to_pylist() for table in tables] == [ROWS] * 6
    assert {table.fingerprint() for table in tables} == {read(CLEAN).fingerprint()}


@pytest.mark.parametrize("missing", [pd.NaT, np.datetime64("NaT"), np.float32("nan")])
def test_a_missing_value_from_pandas_or_numpy_is_an_empty_cell(missing):
    table = read_table("questions", [{"question_id": 1, "text": "x", "created_at": missing, "author": missing}])
    assert (table["created_at"], table["author"]) == ([None], [None])


def test_a_tsv_need_not_quote(read):
    assert read('post_id\tauthor\ttext\n1\ta\t"Yes" she said\n', "t.tsv")["text"] == ['"Yes" she said']


@pytest.mark.parametrize("mark", "\t|")
@pytest.mark.parametrize(
    "content",
    [
        'post_id,author,text\n1,a,"Never give up\n2,b,hello\n3,c,my TV is 55"\n4,d,ok\n',
        'post_id,text,author\n1,"Never give up,a\n\n2,my TV is 55",b\n',
    ],
)
def test_stray_quotes_never_merge_rows(read, content, mark):
    with pytest.raises(InputError, match=r"line 2: a quote opens here and closes on line 4.*\.jsonl"):
        read(content.replace(",", mark), "t.tsv")


def test_a_quoted_tsv_may_hold_indented_code(read):
    table = read('post_id\tauthor\ttext\n1\ta\t"if x:\n\t\ty"\n2\tb\t"one\ntwo"\n', "t.tsv")
    assert table["text"] == ["if x:\n\t\ty", "one\ntwo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,author,text\n1,a,x\n", "no column named post_id; its header is 'id'"),
        ("key,who,words\nfirst,ann,hello\n", "no column named post_id or author or text"),
        ("post_id,author,text\n", "no rows"),
        ("", "no rows"),
        ("post_id,author,text,Text\n1,a,x,y\n", "two columns named text"),
        ('post_id,author,text\n1,a,"x\ny"\n1,b,y\n', "line 4: duplicate post_id '1', first seen at line 2"),
        ("post_id,author,text\n1,a,x\n1.2E+18,a,x\n", "line 3, column post_id: 1.2E.18 is an id that was rounded"),
        ("post_id;author;text\n1,2E+18;a;x\n", "rounded"),
        ("post_id,author,text\n" + "".join(f"{i}15570726405152000,a,x\n" for i in (1, 2, 3)), "line 2: .* 15th digit"),
        ("post_id,author,text\n1,,x\n", "line 2, column author: the cell is empty"),
        ("post_id,author,text\n1,a,#NAME?\n", "a spreadsheet replaced"),
        ("post_id,author,text\n1,a,x, and y\n", "line 2: 4 cells under a header of 3"),
        ('post_id,author,text\n1,a,"x\n2,a,y\n', "line 2: unexpected end"),
        ('post_id,author,text,mentions\n1,a,x,"b, c"\n', "looks like several users"),
        ("post_id,author,text,mentions\n1,a,@b @c,b c\n", "is several users"),
        ("post_id,author,text,created_at\n1,a,x,01/02/2024\n", "the day or the month first"),
        ("post_id,author,text,created_at\n1,a,x,March 5\n", "not a time"),
        ("post_id,author,text,created_at\n1,a,x,2024-01-01 10:00 CST\n", "not a time"),
        ("post_id,author,text\n1,a,café\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_faulty_csv_is_refused_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('{"post_id": 1.2e18, "author": "a", "text": ""}', "t.jsonl", "line 1, column post_id: .* rounded"),
        ('{"post_id": 1, "author": "a", "text": ""}\n\n{"post', "t.jsonl", "line 3: not valid JSON"),
        ("5", "t.jsonl", "expected an object"),
        ('{"post_id": 1, "author": {"name": "a"}, "text": ""}', "t.jsonl", "expected text, found a dict"),
        ("x", "t.parquet", "as Parquet"),
        ("x", "t.xls", "Save it as .csv"),
        ("x", "t.xlsx", "as an Excel workbook"),
    ],
)
def test_other_faulty_files_are_refused(read, content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-01-31 12:00:00",
        "2024-01-31T14:00:00+02:00",
        "31/01/2024 12:00",
        "1/31/2024 12:00 PM",
        "31.01.2024 12:00",
        "31. 1. 2024 12:00",
        "1/31/24 12:00",
        "Wed, 31/01/2024 12:00",
        "12:00 31/01/2024",
        "31-Jan-24 12:00",
        "Jan 31, 2024 14:00 GMT+2",
        "Wed Jan 31 13:00:00 +0100 2024",
        "1706702400",
        1706702400000,
        "45322.5",
    ],
)
def test_spellings_of_a_time(spelling):
    table = read_table("posts", [{"post_id": 1, "author": "a", "text": "", "created_at": spelling}])
    assert table["created_at"] == [datetime(2024, 1, 31, 12, tzinfo=UTC)]


def test_one_plain_date_settles_the_column(read):
    table = read("post_id,author,text,created_at\n1,a,x,01/02/2024\n2,a,x,13/02/2024\n3,a,x,\n")
    assert [time and time.month for time in table["created_at"]] == [2, 2, None]
    assert table.times.argsort().tolist() == [2, 0, 1]


def times(*column):
    rows = [{"post_id": i, "author": "a", "text": "", "created_at": cell} for i, cell in enumerate(column)]
    return [str(time.date()) for time in read_table("posts", rows)["created_at"]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["23-12-30", "24-01-05", "24-02-01"], "row 1, .*'23-12-30' may have the day or the year first"),
        (["24.01.05"], "the day or the year first"),
        (["24/01/05T10:00"], "the day or the year first"),
        (["01/02/03"], "the day or the month or the year first"),
        (["Thu 01/02/2024"], "the day or the month first"),
        (["10:00 01/02/2024"], "the day or the month first"),
        (["10:00 UTC 01/02/2024", "10:00 UTC 13/02/2024"], "row 1, .*not a time"),
        (["10:00:00.5 01/02/2024"], "not a time"),
        (["'01/02/2024"], "not a time"),
        (["'24-01-05"], "not a time"),
        (["01 02 2024"], "the day or the month first"),
        (["13/02/2024", "02/13/2024"], "no one order"),
        (["13/02/2024", "31/02/2024"], "row 2, .* not a date"),
    ],
)
def test_the_order_of_a_date_is_never_guessed(column, message):
    with pytest.raises(InputError, match=message):
        times(*column)


def test_two_digit_years_are_read_when_the_column_settles_their_place():
    assert times("05-Jan-24", "2024/1/5 10:00", "10:00 2024/01/05", "'13/01/2024") == ["2024-01-05"] * 3 + [
        "2024-01-13"
    ]
    assert times("24-01-05", "99-12-30") == ["2024-01-05", "1999-12-30"]
    assert times("23/12/30", "24/1/5") == ["2023-12-30", "2024-01-05"]
    assert times("30/12/23", "5/1/24") == ["2023-12-30", "2024-01-05"]


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ("Awww...@bob look", ["bob"]),
        ("awww.so.cute,@bob", ["bob"]),
        ("www...@bob", ["bob"]),
        ("(www.m.com/@no) 見てwww.m.com/@no HTTPS://M.COM/@no", []),
    ],
)
def test_only_a_link_hides_a_handle(text, mentions):
    assert handles(text) == mentions


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        (json.dumps(["café", "猫😀", 'a "b"', None]), ["café", "猫😀", 'a "b"']),
        (ascii(["café", 'it\'s "x"', "a|b", "[c]"]), ["café", 'it\'s "x"', "a|b", "[c]"]),
        ("['Help wanted'\n 'a, b']", ["Help wanted", "a, b"]),
        ("[Help wanted]", ["Help wanted"]),
        ("[Pets > Cats, Cars]", ["Pets > Cats", "Cars"]),
        ("[Men's wear, Kids' toys]", ["Men's wear", "Kids' toys"]),
        ("[Pets|Cars]", ["Pets", "Cars"]),
        ("[12 34]", ["12", "34"]),
        ("[Help\xa0wanted, Help  wanted]", ["Help wanted"]),
        ("[]", []),
    ],
)
def test_a_list_in_brackets(cell, names):
    assert cells.categories(cell) == names


@pytest.mark.parametrize(
    "cell",
    ["[['a', 'b']]", '[{"name": "a"}]', "['a' ... 'z']", "[np.str_('a')]", r"['\x']", "[@a @b]", "[a b]", "[a; b]"],
)
def test_a_list_that_is_not_plain_names_is_refused(cell):
    with pytest.raises(ValueError, match=r"with \|"):
        cells.users(cell)


def test_mentions_come_from_the_text_only_without_the_column():
    row = {"post_id": 1, "author": "a", "text": ".@Bob w/@cy, @bob me@mail.com https://m.com/@no ＠Deeさん"}
    assert read_table("posts", [row])["mentions"] == [["bob", "cy", "dee"]]
    assert read_table("posts", [row | {"mentions": None}])["mentions"] == [[]]


def test_taken_rows_keep_their_places(read):
    taken = read(CLEAN).take([1, 0]).take([0])
    assert taken.ids == ["8"] and taken.places[0].endswith("t.csv, line 4")


def test_questions_and_pairs(read):
    questions = read('question_id,text,categories,answerers\n1,x,"A>B | Tips, tricks",12|@Al\n', kind="questions")
    assert (questions["categories"], questions["answerers"]) == ([["A > B", "Tips, tricks"]], [["12", "al"]])
    pairs = read("post_id,text,possessee,start,existence\n1, a b,a,1.0,Yes\n1, a b,b,3,\n", kind="pairs")
    assert (pairs["text"], pairs["start"], pairs["existence"]) == ([" a b"] * 2, [1, 3], ["yes", None])


@pytest.mark.parametrize(
    ("row", "message"),
    [("Total,,,29", "line 2 has a start but no possessee"), ("1,a b,b,1.2E+03", "not a character offset")],
)
def test_a_faulty_start_is_refused(read, row, message):
    with pytest.raises(InputError, match=message):
        read(f"post_id,text,possessee,start\n{row}\n", kind="pairs")


def test_other_ways_of_joining_categories(read):
    def categories(*column):
        lines = "".join(f'{i},x,"{cell}"\n' for i, cell in enumerate(column))
        return read("question_id,text,categories\n" + lines, kind="questions")["categories"]

    assert categories("<python><c++>", "[meta] site|[x]") == [["python", "c++"], ["[meta] site", "[x]"]]
    assert categories("[Help wanted]", "[Help wanted]|Bug") == [["[Help wanted]"], ["[Help wanted]", "Bug"]]
    assert categories("Tips, tricks", "Tips, tricks > SQL") == [["Tips, tricks"], ["Tips, tricks > SQL"]]
    assert categories("python, django|", "python") == [["python, django"], ["python"]]
    for column in (["python;flask"], ["python, django", "python"]):
        with pytest.raises(InputError, match=r"line 2, .* several categories"):
            categories(*column)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv(tmp_path_factory, texts, separator):
    # These two are refused on purpose: a spreadsheet's error, and text that looks like further rows.
    assume(cells.SPREADSHEET_ERRORS.isdisjoint(texts))
    assume(separator != "\t" or all(text.count("\t") < 2 for text in texts))
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [("post_id", "author", "text"), *((i, "a", text) for i, text in enumerate(texts))]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert read_table("posts", path)["text"] == texts


def test_written_rows_stay_text_in_a_spreadsheet(tmp_path):
    rows = [{"post_id": "=1+1", "users": ["@a", "b"], "scores": [-0.5, 0.25]}]
    for name in ("p.csv", "p.jsonl", "p.parquet"):
        write_rows(rows, tmp_path / name)
    assert (tmp_path / "p.csv").read_text("utf-8-sig").splitlines()[1] == "'=1+1,'@a|b,-0.5|0.25"
    assert json.loads((tmp_path / "p.jsonl").read_text()) == rows[0]
    assert pd.read_parquet(tmp_path / "p.parquet")["users"][0].tolist() == ["@a", "b"]
    with pytest.raises(InputError, match="ends in"):
        write_rows(rows, tmp_path / "p.xlsx")
