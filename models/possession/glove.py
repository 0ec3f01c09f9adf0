"""GloVe vectors, streamed from Stanford's text or zip files or from gzip."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from stores.errors import InputError

FORMAT = "Give a GloVe file (a word and its numbers on each line) as text, .gz or .zip."


@dataclass(frozen=True)
class Vectors:
    words: list[str]
    matrix: np.ndarray  # (words, dimensions) float16


def read_vectors(path: str | Path, needed: Collection[str], commonest: int = 0) -> Vectors:
    """The vectors of the `needed` words and of the file's first `commonest`, and no others.

    Words are lower-cased. GloVe files are sorted by frequency, so the commonest casing wins.
    """
    kept: dict[str, np.ndarray] = {}
    missing = set(needed)
    try:
        with _opened(Path(path)) as file:
            first = file.readline()
            width = len(first.split()) - 1
            if width < 2:
                raise InputError(f"{path} does not start with a word vector. {FORMAT}")
            for number, line in enumerate(chain([first], file), 1):
                written, _, numbers = line.partition(b" ")
                word = written.decode("utf-8-sig" if number == 1 else "utf-8", "replace").lower()
                if number > commonest and word not in missing:
                    if not missing:
                        break
                    continue
                fields = numbers.split()
                # The 840B file has entries with spaces in them, such as ". . .": no token is one.
                if word in kept or len(fields) > width or not line.strip():
                    continue
                kept[word] = _parsed(fields, width, f"{path}, line {number}")
                missing.discard(word)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the vectors in {path}: {error}. {FORMAT}") from error
    return Vectors(list(kept), np.array(list(kept.values()), np.float16).reshape(-1, width))


def side_by_side(tables: Sequence[Vectors]) -> Vectors:
    """Each word's vectors concatenated, with zeros where a table lacks the word."""
    words = dict.fromkeys(word for table in tables for word in table.words)
    rows = {word: row for row, word in enumerate(words)}
    ends = np.cumsum([table.matrix.shape[1] for table in tables])
    matrix = np.zeros((len(rows), ends[-1]), np.float16)
    for table, end in zip(tables, ends, strict=True):
        matrix[[rows[word] for word in table.words], end - table.matrix.shape[1] : end] = table.matrix
    return Vectors(list(rows), matrix)


def _parsed(fields: list[bytes], width: int, place: str) -> np.ndarray:
    try:
        vector = np.array(fields, np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if len(vector) != width or not np.abs(vector).max() <= np.finfo(np.float16).max:
        raise InputError(f"{place} is not a word and {width} numbers. {FORMAT}")
    return vector.astype(np.float16)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """`a.zip/b.txt` is a member of a zip; a bare zip means its largest, the widest vectors."""
    with ExitStack() as stack:
        archive = next((p for p in (path, *path.parents) if p.suffix.lower() == ".zip"), None)
        if archive and archive.is_file():
            zipped = stack.enter_context(zipfile.ZipFile(archive))
            names = [m.filename for m in sorted(zipped.infolist(), key=lambda m: -m.file_size)]
            wanted = names[:1] if path == archive else [path.relative_to(archive).as_posix()]
            if not wanted or wanted[0] not in names:
                raise InputError(f"{path} names no vector file. The zip holds: {', '.join(names)}.")
            # A zip member's own readline is slow.
            yield stack.enter_context(io.BufferedReader(cast(io.RawIOBase, zipped.open(wanted[0])), 1 << 20))
        elif path.suffix.lower() == ".gz":
            yield cast(BinaryIO, stack.enter_context(gzip.open(path)))
        else:
            yield stack.enter_context(path.open("rb"))
