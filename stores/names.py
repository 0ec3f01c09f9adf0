"""File names as text: any bytes in, valid Unicode out, and back again."""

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
    if text.isascii() and "\\" not in text:
        return text
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode()))


def full_path(source: str, path: str) -> str:
    return f"{source.removesuffix('/')}/{path}"


def holds(folder: str, path: str) -> bool:
    """Whether a full path is this folder, or is in it."""
    return f"{path}/".startswith(folder.removesuffix("/") + "/")


def split_names(names: str | Iterable[str], tidy: Callable[[str], str] = str) -> list[str]:
    """From a list, or from text that joins them by commas. Each is given once."""
    parts = names.split(",") if isinstance(names, str) else names
    return list(dict.fromkeys(filter(None, (tidy(name.strip()) for name in parts))))


def printable(text: str) -> str:
    """Text for one line of a terminal: control characters and undecodable bytes are written as escapes."""
    if text.isprintable():
        return text
    text = os.fsencode(text).decode("utf-8", "backslashreplace")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listed(lines: Sequence[str], most: int = 10) -> str:
    """The first lines as an indented list, to follow a colon."""
    shown = "".join(f"\n  {printable(line)}" for line in lines[:most])
    return shown + (f"\n  and {len(lines) - most:,} more" if len(lines) > most else "")
