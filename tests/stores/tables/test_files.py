"""Joined files, carriage returns, escapes, encodings and workbooks."""

import gzip
import json
from datetime import UTC, datetime

import openpyxl
import pytest

from stores.errors import InputError

FIRST = "post_id,author,text\n1,ann,hello\n"


@pytest.mark.parametrize(
    "second",
    [
        "post_id,text,author\n2,bye,bo\n",
        "Post ID,AUTHOR,Text\r\n2,bo,bye\r\n",
        "\ufeffpost_id,author,text\n2,bo,bye\n",
        '\ufeff"text","post_id","author"\n"bye","2","bo"\n',
        ",likes,author,post_id,text\n0,5,bo,2,bye\n",
    ],
)
def test_joined_files_each_follow_their_own_header(read, second):
    table = read(FIRST + second + FIRST.replace("1", "3"))
    assert (table.ids, table["author"], table["text"]) == (list("123"), ["ann", "bo", "ann"], ["hello", "bye", "hello"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIRST + "post_id,author,text,mentions\n2,bo,x,ann\n", "line 3: a second header .* has mentions"),
        (FIRST + "id,author,text\n2,bo,x\n", "line 3: a second header .* has post_id"),
        (FIRST + "post_id;author;text\n2;bo;x\n", "line 3: .* the same separator"),
        (FIRST.strip() + FIRST, "line 2: .* end each with a line break"),
    ],
)
def test_joined_files_that_do_not_fit_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_row_may_hold_the_names_of_columns(read):
    assert read(FIRST + "p2,author,text\n")["author"] == ["ann", "author"]


def test_joined_json_files(read):
    first, second = ({"post_id": i, "author": "a", "text": "x"} for i in (1, 2))
    assert read(f"\ufeff{json.dumps(first)}\n\ufeff{json.dumps(second)}\n", "t.jsonl").ids == ["1", "2"]
    assert read(f"{json.dumps([first])}\n\ufeff{json.dumps([second])}", "t.json").ids == ["1", "2"]
    assert read(json.dumps(first, indent=2) + json.dumps(second, indent=2), "t.json").ids == ["1", "2"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("mark", ",\t")
def test_a_lone_carriage_return_is_part_of_the_text(read, end, mark):
    lines = ["post_id,author,text", "1,ann,morning\rsee you @bo", '2,bo,"a\r\rb"', ""]
    table = read(end.join(lines).replace(",", mark))
    assert (table["text"], table["mentions"]) == (["morning\rsee you @bo", "a\r\rb"], [["bo"], []])
    assert table.places[1].endswith("line 3")


def test_rows_may_all_end_in_carriage_returns(read):
    assert read('post_id,author,text\r1,a,"x\ny"\r2,b,z\r')["text"] == ["x\ny", "z"]


@pytest.mark.parametrize("mark", ",\t")
@pytest.mark.parametrize("text", [r'"she said \"hi\" to me"', r'"55\""'])
def test_backslash_escapes_are_named(read, mark, text):
    with pytest.raises(InputError, match=r"line 3: .*backslash escapes"):
        read(f"{FIRST}2,bo,{text}\n".replace(",", mark))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", "post_id,author,text\n1,a,café €\n"), ("t.jsonl", '{"post_id": 1, "author": "a", "text": "café €"}\n')],
)
def test_another_encoding_is_read_once_it_is_named(read, encoding, name, content):
    with pytest.raises(InputError, match=f"not UTF-8.*--encoding {encoding}"):
        read(content.encode(encoding), name)
    assert read(content.encode(encoding), name, encoding=encoding)["text"] == ["café €"]
    assert read(gzip.compress(content.encode(encoding)), name + ".gz", encoding=encoding)["text"] == ["café €"]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(InputError, match="no encoding named"):
        read(FIRST, encoding=encoding)


def test_json_cut_at_any_byte_is_said_to_be(read):
    line = '{"post_id": 12, "author": "a", "n": [null, false, -1.5], "text": "é \\u00e9 \\"x"}\n'.encode()
    for end in range(1, len(line) - 1):
        with pytest.raises(InputError, match="cut off"):
            read(line + line[:end], "t.jsonl")
    with pytest.raises(InputError, match=r"line 1: .* The line is cut off"):
        read(line[:20] + b"\n" + line, "t.jsonl")


@pytest.mark.parametrize("column", ["categories", "answerers"])
def test_names_joined_by_spaces_are_refused(read, column):
    def names(*cells):
        lines = "".join(f"{i},x,{cell}\n" for i, cell in enumerate(cells))
        return read(f"question_id,text,{column}\n{lines}", kind="questions")[column]

    for cells in (["tax legal", "tax", "legal", "hiring tax"], ["a b", "b c", "c a"]):
        with pytest.raises(InputError, match=rf"line 2, column {column}: .* spaces between them"):
            names(*cells)
    if column == "answerers":
        with pytest.raises(InputError, match="spaces between them"):
            names("12 34")
    assert names("games", "board games", "video games", "help wanted")[1] == ["board games"]
    assert names("video games|", "video", "games")[0] == ["video games"]


@pytest.fixture
def workbook(read, tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "saved.xlsx")
        return read((tmp_path / "saved.xlsx").read_bytes(), "t.xlsx")

    return workbook


HEADER = ["Post ID", "author", "text", "created_at"]


def test_a_workbook_gives_the_sheet_with_the_table(workbook):
    rows = [["My posts"], [], HEADER, [1, "Ann", "hi_x000D_\n@bo", datetime(2024, 1, 31, 10)], [], ["007", "bo", 5]]
    table = workbook(notes=[["text"]], posts=rows)
    assert (table.ids, table["text"], table["mentions"]) == (["1", "007"], ["hi\r\n@bo", "5"], [["bo"], []])
    assert table["created_at"] == [datetime(2024, 1, 31, 10, tzinfo=UTC), None]
    assert table.places[1].endswith("t.xlsx, row 6")


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"a": [HEADER, [1.2345678901234567e18, "a", "x"]]}, "row 2, column post_id: .* rounded"),
        ({"a": [HEADER, [1, "a", "#NAME?"]]}, "a spreadsheet replaced"),
        ({"a": [HEADER, [1, "a", "=) hello"]]}, "row 2, column text: .* formula with no value"),
        ({"a": [HEADER, [1, "a", "x"]], "b": [HEADER, [2, "a", "x"]]}, "both the sheets 'a' and 'b'"),
        ({"a": [["x", "y"], [1, 2]]}, "no column named post_id"),
    ],
)
def test_a_faulty_workbook_is_refused(workbook, sheets, message):
    with pytest.raises(InputError, match=message):
        workbook(**sheets)
