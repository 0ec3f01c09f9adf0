"""Reads the Posts.xml of a Stack Exchange data dump as a questions table, in bounded memory."""

import codecs
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from xml.parsers import expat

from stores.errors import InputError
from stores.tables.formats.text import open_text
from stores.tables.markup import unescape
from stores.tables.pictures import MOST_PICTURES

QUESTION_TYPE = "1"  # values of PostTypeId
ANSWER_TYPE = "2"
CHUNK_CHARACTERS = 1 << 19
LONGEST_REFERENCE = 20  # characters, of one such as &#x1F600;
DECLARATION_CHARACTERS = 200  # the start of the file that is searched for its encoding

_TAG = re.compile(r"[^<>|]+")  # "<a><b>" in older dumps, "|a|b|" in newer ones
_IMAGE_URL = re.compile(r"""<img\b[^<>]*?\ssrc\s*=\s*["']([^"'?#<>]+)""", re.IGNORECASE)
_CHARACTER_REFERENCE = re.compile(
    r"&#(?!x0?[AD];)"  # the commonest references, those of line breaks, are passed over for speed
    r"(?:x0*(?P<hex>[0-9A-Fa-f]{1,8})[0-9A-Fa-f]*+|0*(?P<decimal>[0-9]{1,8})[0-9]*+);"
)
# A NUL is left to be refused, as a download that failed can have a stretch of them in place of rows.
_FORBIDDEN_CHARACTER = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_DECLARED_ENCODING = re.compile(r"""<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w-]+)""", re.IGNORECASE)
_REMEDY = "Give the Posts.xml from a Stack Exchange data dump, unpacked from its .7z."


def read_stackexchange(path: Path, encoding: str | None = None) -> Iterator[dict[str, object]]:
    """Yield the dump's questions with their tags, answerers and pictures' file names."""
    encoding = encoding or _stated_encoding(path)
    has_questions = False
    # An answer can lie anywhere in the file, so a first pass indexes them. SQLite keeps the
    # unnamed database in a temporary file once it outgrows its cache.
    with closing(sqlite3.connect("")) as answers:
        _index_answers(answers, _posts(path, encoding, ANSWER_TYPE))
        for post in _posts(path, encoding, QUESTION_TYPE):
            has_questions = True
            yield _question(post, answers)
    if not has_questions:
        raise InputError(f"{path} holds no questions. {_REMEDY}")


def _index_answers(database: sqlite3.Connection, answers: Iterator[dict[str, str]]) -> None:
    # The answer of a deleted account has no OwnerUserId.
    rows = ((answer.get("ParentId"), answer["OwnerUserId"]) for answer in answers if "OwnerUserId" in answer)
    database.execute("CREATE TABLE answers (question TEXT, user TEXT)")
    database.executemany("INSERT INTO answers VALUES (?, ?)", rows)
    database.execute("CREATE INDEX by_question ON answers (question)")


def _question(post: dict[str, str], answers: sqlite3.Connection) -> dict[str, object]:
    body = post.get("Body", "")
    image_urls = _IMAGE_URL.findall(body)[:MOST_PICTURES]
    users = answers.execute("SELECT user FROM answers WHERE question = ? ORDER BY rowid", (post["Id"],))
    return {
        "question_id": post["Id"],
        "title": post.get("Title"),
        "text": body,
        "author": post.get("OwnerUserId"),
        "created_at": post.get("CreationDate"),
        "image": [unescape(url).split("/")[-1] for url in image_urls],
        "categories": _TAG.findall(post.get("Tags", "")),
        "answerers": list(dict.fromkeys(user for (user,) in users)),
    }


def _posts(path: Path, encoding: str | None, post_type: str) -> Iterator[dict[str, str]]:
    """Yield the attributes of each post of this type that has not been deleted."""
    parser = expat.ParserCreate()
    parsed_posts: list[dict[str, str]] = []

    def collect_post(element: str, attributes: dict[str, str]) -> None:
        if element != "row":
            return
        if "Id" not in attributes or "PostTypeId" not in attributes:
            raise InputError(f"{path}, line {parser.CurrentLineNumber}: a row has no Id or PostTypeId. {_REMEDY}")
        if attributes["PostTypeId"] == post_type and not attributes.get("DeletionDate"):
            parsed_posts.append(attributes)

    def refuse_doctype(*_: object) -> None:
        # Dumps have none, and its entities could expand without limit.
        raise InputError(f"{path} has a DOCTYPE, which no dump has. {_REMEDY}")

    parser.StartElementHandler = collect_post
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        for chunk in _chunks(path, encoding):
            parser.Parse(_without_forbidden_characters(chunk))
            yield from parsed_posts
            parsed_posts.clear()
        parser.Parse("", True)  # the end of the file
        yield from parsed_posts
    except expat.ExpatError as error:
        raise InputError(f"{path} is cut short or is not XML ({error}). {_REMEDY}") from error


def _stated_encoding(path: Path) -> str | None:
    """XML states its own encoding: UTF-16 by a byte order mark, and any other in its declaration."""
    with open_text(path, "latin-1") as file:
        head = file.read(DECLARATION_CHARACTERS)
    if head.encode("latin-1").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    declared = _DECLARED_ENCODING.match(head)
    return declared[1] if declared else None


def _chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text in pieces, none of which ends inside a character reference."""
    with open_text(path, encoding) as file:
        unfinished_reference = ""
        while new_text := file.read(CHUNK_CHARACTERS):
            chunk = unfinished_reference + new_text
            last_reference = chunk.rfind("&", -len(new_text) - LONGEST_REFERENCE)
            is_unfinished = last_reference >= 0 and ";" not in chunk[last_reference:]
            end = last_reference if is_unfinished else len(chunk)
            yield chunk[:end]
            unfinished_reference = chunk[end:]
        yield unfinished_reference


def _without_forbidden_characters(text: str) -> str:
    """Dumps hold characters that XML forbids, and references to them. A parser must stop at the first."""
    text = _CHARACTER_REFERENCE.sub(_reference_if_allowed, text)
    return _FORBIDDEN_CHARACTER.sub("", text)


def _reference_if_allowed(reference: re.Match[str]) -> str:
    code = int(reference["hex"], 16) if reference["hex"] else int(reference["decimal"])
    # These ranges are the rule `Char` of XML 1.0.
    is_allowed = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE or 0xFFFF < code <= 0x10FFFF
    return reference[0] if is_allowed else ""
