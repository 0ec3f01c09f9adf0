"""Reads GloVe vectors from text, zip or gzip files, one line at a time."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from stores.errors import InputError

REMEDY = "Give a GloVe file (a word and its numbers on each line) as text, .gz or .zip."
ZIP_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class Vectors:
    """Holds words and their vectors, in the same order."""

    words: list[str]
    matrix: np.ndarray  # (words, dimensions) float16


def read_vectors(path: str | Path, needed: Collection[str], commonest: int = 0) -> Vectors:
    """The vectors of the `needed` words and of the file's first `commonest`, and no others.

    Words are lower-cased. GloVe files are sorted by frequency, so the commonest casing wins.
    """
    try:
        with _opened(Path(path)) as file:
            return _read_lines(file, str(path), needed, commonest)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the vectors in {path}: {error}. {REMEDY}") from error


def side_by_side(files: Sequence[Vectors]) -> Vectors:
    """Each word's vectors from all the files, concatenated. A file that lacks the word gives zeros."""
    words = list(dict.fromkeys(word for file in files for word in file.words))
    row_of_word = {word: row for row, word in enumerate(words)}
    matrix = np.zeros((len(words), sum(file.matrix.shape[1] for file in files)), np.float16)
    first_column = 0
    for file in files:
        rows = [row_of_word[word] for word in file.words]
        width = file.matrix.shape[1]
        matrix[rows, first_column : first_column + width] = file.matrix
        first_column += width
    return Vectors(words, matrix)


def _read_lines(file: BinaryIO, name: str, needed: Collection[str], commonest: int) -> Vectors:
    first_line = file.readline()
    width = len(first_line.split()) - 1
    if width < 2:
        raise InputError(f"{name} does not start with a word vector. {REMEDY}")
    vectors: dict[str, np.ndarray] = {}
    missing = set(needed)
    for number, line in enumerate(chain([first_line], file), 1):
        if number > commonest and not missing:
            break
        encoded_word, _, numbers = line.partition(b" ")
        word = encoded_word.decode("utf-8-sig" if number == 1 else "utf-8", "replace").lower()
        if number > commonest and word not in missing:
            continue
        fields = numbers.split()
        # The 840B file has entries with spaces in them, such as ". . .", which no token equals.
        if word in vectors or len(fields) > width or not line.strip():
            continue
        vectors[word] = _parse_vector(fields, width, f"{name}, line {number}")
        missing.discard(word)
    matrix = np.array(list(vectors.values()), np.float16).reshape(-1, width)
    return Vectors(list(vectors), matrix)


def _parse_vector(fields: list[bytes], width: int, place: str) -> np.ndarray:
    with suppress(ValueError):
        vector = np.array(fields, np.float32)
        if len(vector) == width and np.abs(vector).max() <= np.finfo(np.float16).max:
            return vector.astype(np.float16)
    raise InputError(f"{place} is not a word and {width} numbers. {REMEDY}")


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    zip_path = next((part for part in (path, *path.parents) if part.suffix.lower() == ".zip"), None)
    if zip_path and zip_path.is_file():
        with zipfile.ZipFile(zip_path) as archive:
            member = cast(io.RawIOBase, archive.open(_member_name(archive, zip_path, path)))
            with io.BufferedReader(member, ZIP_BUFFER_BYTES) as file:  # a member's own readline is slow
                yield file
    else:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rb") as stream:
            yield cast(BinaryIO, stream)


def _member_name(archive: zipfile.ZipFile, zip_path: Path, path: Path) -> str:
    """`a.zip/b.txt` names a member. The zip alone means its largest member, which has the widest vectors."""
    largest_first = sorted(archive.infolist(), key=lambda member: member.file_size, reverse=True)
    names = [member.filename for member in largest_first]
    if path == zip_path and names:
        return names[0]
    name = path.relative_to(zip_path).as_posix()
    if name not in names:
        raise InputError(f"{path} names no vector file. The zip holds: {', '.join(names)}.")
    return name
