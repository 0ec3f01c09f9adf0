"""File names as text: any bytes in, valid Unicode out, and back again."""

import os
import re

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
