"""Paths as text: escaping their undecodable bytes, joining and comparing them, and showing them in messages."""

import os
import re
from collections.abc import Callable, Iterable, Sequence

_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


def escape(path: str) -> str:
    r"""Write each undecodable byte as \xNN. A name that already looks like that gets its backslash escaped."""
    if path.isascii() and "\\" not in path:
        return path
    return _ESCAPE.sub(rb"\\x5cx\1", os.fsencode(path)).decode("utf-8", "backslashreplace")


def unescape(text: str) -> str:
    """Undo `escape`, which gives a path that the file system knows."""
    if text.isascii() and "\\" not in text:
        return text
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode()))


def full_path(source: str, path: str) -> str:
    return f"{source.removesuffix('/')}/{path}"


def holds(folder: str, path: str) -> bool:
    """Whether a full path is this folder, or is in it."""
    return f"{path}/".startswith(folder.removesuffix("/") + "/")


def split_names(names: str | Iterable[str], tidy: Callable[[str], str] = str) -> list[str]:
    """The distinct, non-empty names in a list or in comma-separated text, each passed through `tidy`."""
    parts = names.split(",") if isinstance(names, str) else names
    tidied = [tidy(part.strip()) for part in parts]
    return list(dict.fromkeys(name for name in tidied if name))


def printable(text: str) -> str:
    """Text for one line of a terminal: control characters and undecodable bytes are written as escapes."""
    if text.isprintable():
        return text
    text = os.fsencode(text).decode("utf-8", "backslashreplace")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listed(lines: Sequence[str], most: int = 10) -> str:
    """The first lines as an indented list, to follow a colon."""
    shown = "".join(f"\n  {printable(line)}" for line in lines[:most])
    if len(lines) > most:
        shown += f"\n  and {len(lines) - most:,} more"
    return shown
