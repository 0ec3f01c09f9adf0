"""Read the Posts.xml of a Stack Exchange data dump as a questions table, in bounded memory."""

import codecs
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from xml.parsers import expat

from stores.errors import InputError
from stores.tables.files import open_text
from stores.tables.markup import unescape
from stores.tables.pictures import MOST_PICTURES

QUESTION, ANSWER = "1", "2"  # PostTypeId
_TAG = re.compile(r"[^<>|]+")  # "<a><b>" in older dumps, "|a|b|" in newer ones
_IMAGE = re.compile(r"""<img\b[^<>]*?\ssrc\s*=\s*["']([^"'?#<>]+)""", re.IGNORECASE)
# The commonest references, those of line breaks, are passed over for speed.
_REFERENCE = re.compile(r"&#(?!x0?[AD];)(?:x0*([0-9A-Fa-f]{1,8})[0-9A-Fa-f]*+|0*([0-9]{1,8})[0-9]*+);")
# A NUL is left to be refused, as a download that failed can have a stretch of them in place of rows.
_CONTROL = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_DECLARED_ENCODING = re.compile(r"""<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w-]+)""", re.IGNORECASE)
CHUNK_CHARACTERS = 1 << 19
PICTURE_NAMES = "Each picture is looked for under the file name in its URL."
_EXPECTED = "Give the Posts.xml from a Stack Exchange data dump, unpacked from its .7z."


def read_stackexchange(path: Path, encoding: str | None = None) -> Iterator[dict[str, object]]:
    """Yield the dump's questions with their tags, answerers and pictures' file names."""
    encoding = encoding or _stated_encoding(path)
    # An answer can lie anywhere in the file, so a first pass indexes them. SQLite keeps the
    # unnamed database in a temporary file once it outgrows its cache.
    with closing(sqlite3.connect("")) as answers:
        answers.execute("CREATE TABLE answers (question TEXT, user TEXT)")
        answers.executemany(
            "INSERT INTO answers VALUES (?, ?)",
            (
                (post.get("ParentId"), post["OwnerUserId"])
                for post in _posts(path, encoding, ANSWER)
                if "OwnerUserId" in post  # a deleted account has no id
            ),
        )
        answers.execute("CREATE INDEX by_question ON answers (question)")
        found = False
        for post in _posts(path, encoding, QUESTION):
            found = True
            yield _question(post, answers)
    if not found:
        raise InputError(f"{path} holds no questions. {_EXPECTED}")


def _question(post: dict[str, str], answers: sqlite3.Connection) -> dict[str, object]:
    body = post.get("Body", "")
    users = answers.execute("SELECT user FROM answers WHERE question = ? ORDER BY rowid", (post["Id"],))
    return {
        "question_id": post["Id"],
        "title": post.get("Title"),
        "text": body,
        "author": post.get("OwnerUserId"),
        "created_at": post.get("CreationDate"),
        "image": [unescape(url).rpartition("/")[2] for url in _IMAGE.findall(body)[:MOST_PICTURES]],
        "categories": _TAG.findall(post.get("Tags", "")),
        "answerers": list(dict.fromkeys(user for (user,) in users)),
    }


def _posts(path: Path, encoding: str | None, kind: str) -> Iterator[dict[str, str]]:
    """Yield the attributes of each post of one PostTypeId that has not been deleted."""
    parser = expat.ParserCreate()
    ready: list[dict[str, str]] = []

    def start(name: str, attributes: dict[str, str]) -> None:
        if name != "row":
            return
        if "Id" not in attributes or "PostTypeId" not in attributes:
            raise InputError(f"{path}, line {parser.CurrentLineNumber}: a row has no Id or PostTypeId. {_EXPECTED}")
        if attributes["PostTypeId"] == kind and not attributes.get("DeletionDate"):
            ready.append(attributes)

    def refuse_doctype(*_: object) -> None:
        # Dumps have none, and its entities could expand without limit.
        raise InputError(f"{path} has a DOCTYPE, which no dump has. {_EXPECTED}")

    parser.StartElementHandler = start
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        for chunk in _chunks(path, encoding):
            parser.Parse(_CONTROL.sub("", _REFERENCE.sub(_if_allowed, chunk)))
            yield from ready
            ready.clear()
        parser.Parse("", True)
        yield from ready
    except expat.ExpatError as error:
        raise InputError(f"{path} is cut short or is not XML ({error}). {_EXPECTED}") from error


def _stated_encoding(path: Path) -> str | None:
    """XML states its own encoding: UTF-16 by a byte order mark, and any other in its declaration."""
    with open_text(path, "latin-1") as file:
        head = file.read(200)
    if head.encode("latin-1").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    declared = _DECLARED_ENCODING.match(head)
    return declared[1] if declared else None


def _chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in pieces, none of which ends inside a character reference."""
    with open_text(path, encoding) as file:
        held = ""
        while more := file.read(CHUNK_CHARACTERS):
            chunk = held + more
            start = chunk.rfind("&", -len(more) - 20)
            cut = start if start >= 0 and ";" not in chunk[start:] else len(chunk)
            yield chunk[:cut]
            held = chunk[cut:]
        yield held


def _if_allowed(reference: re.Match[str]) -> str:
    """Dumps hold references to characters that XML forbids, and a parser must stop at the first."""
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    is_allowed = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE or 0xFFFF < code <= 0x10FFFF
    return reference[0] if is_allowed else ""
