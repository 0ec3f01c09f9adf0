"""Read the Posts.xml of a Stack Exchange data dump as a questions table, in bounded memory."""

import html
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from xml.parsers import expat

from stores.errors import InputError

QUESTION, ANSWER = "1", "2"  # PostTypeId
_TAG = re.compile(r"[^<>|]+")  # "<a><b>" in older dumps, "|a|b|" in newer ones
_IMAGE = re.compile(r"""<img\b[^<>]*?\ssrc\s*=\s*["']([^"'?#<>]+)""", re.IGNORECASE)
_EXPECTED = "Give the Posts.xml from a Stack Exchange data dump, unpacked from its .7z."


def read_stackexchange(path: Path) -> Iterator[dict[str, object]]:
    """Yield the dump's questions with their tags, answerers and first picture's file name."""
    # An answer can lie anywhere in the file, so a first pass indexes them. SQLite keeps the
    # unnamed database in a temporary file once it outgrows its cache.
    with closing(sqlite3.connect("")) as answers:
        answers.execute("CREATE TABLE answers (question TEXT, user TEXT)")
        answers.executemany(
            "INSERT INTO answers VALUES (?, ?)",
            (
                (post.get("ParentId"), post["OwnerUserId"])
                for post in _posts(path, ANSWER)
                if "OwnerUserId" in post  # a deleted account has no id
            ),
        )
        answers.execute("CREATE INDEX by_question ON answers (question)")
        found = False
        for post in _posts(path, QUESTION):
            found = True
            yield _question(post, answers)
    if not found:
        raise InputError(f"{path} holds no questions. {_EXPECTED}")


def _question(post: dict[str, str], answers: sqlite3.Connection) -> dict[str, object]:
    body = post.get("Body", "")
    image = _IMAGE.search(body)
    users = answers.execute("SELECT user FROM answers WHERE question = ? ORDER BY rowid", (post["Id"],))
    return {
        "question_id": post["Id"],
        "title": post.get("Title"),
        "text": body,
        "author": post.get("OwnerUserId"),
        "created_at": post.get("CreationDate"),
        "image": (html.unescape(image[1]).rpartition("/")[2] or None) if image else None,
        "categories": _TAG.findall(post.get("Tags", "")),
        "answerers": list(dict.fromkeys(user for (user,) in users)),
    }


def _posts(path: Path, kind: str) -> Iterator[dict[str, str]]:
    """Yield the attributes of each post of one PostTypeId."""
    parser = expat.ParserCreate()
    ready: list[dict[str, str]] = []

    def start(name: str, attributes: dict[str, str]) -> None:
        if name != "row":
            return
        if "Id" not in attributes or "PostTypeId" not in attributes:
            raise InputError(f"{path}, line {parser.CurrentLineNumber}: a row has no Id or PostTypeId. {_EXPECTED}")
        if attributes["PostTypeId"] == kind:
            ready.append(attributes)

    def refuse_doctype(*_: object) -> None:
        # Dumps have none, and its entities could expand without limit.
        raise InputError(f"{path} has a DOCTYPE, which no dump has. {_EXPECTED}")

    parser.StartElementHandler = start
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                parser.Parse(chunk)
                yield from ready
                ready.clear()
            parser.Parse(b"", True)
            yield from ready
    except expat.ExpatError as error:
        raise InputError(f"{path} is cut short or is not XML ({error}). {_EXPECTED}") from error
