import gzip
import tracemalloc
import zipfile

import numpy as np
import pytest

from models.possession.glove import Vectors, read_vectors, side_by_side
from stores.errors import InputError

TEXT = "the 1 2\nBike 3 4\n. . . 9 9\n\x85 7 7\nbike 0 0\ncafé 5 6\nrare 7 8\n"


def as_dict(vectors):
    return dict(zip(vectors.words, vectors.matrix.tolist(), strict=True))


@pytest.mark.parametrize("name", ["v.txt", "windows.txt", "v.txt.gz", "v.zip", "v.zip/wide.txt"])
def test_every_format_gives_the_needed_and_the_commonest_words(tmp_path, name):
    (tmp_path / "v.txt").write_bytes(TEXT.encode())
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "v.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    with zipfile.ZipFile(tmp_path / "v.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("narrow.txt", "the 0 0\n")
        archive.writestr("wide.txt", TEXT)
    vectors = read_vectors(tmp_path / name, {"bike", "café", ".", "absent"}, commonest=1)
    assert as_dict(vectors) == {"the": [1, 2], "bike": [3, 4], "café": [5, 6]}


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "large.txt"
    path.write_text("".join(f"w{i}{' 0.12345' * 100}\n" for i in range(20_000)))
    tracemalloc.start()
    vectors = read_vectors(path, {"w19999"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert vectors.words == ["w19999"]
    assert peak < path.stat().st_size / 8


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", b"", "does not start with a word vector"),
        ("v.txt", b"a 1 2\nb 1", "line 2 is not a word and 2 numbers"),
        ("v.txt", b"a 1 2\nb nan 1\n", "line 2"),
        ("v.txt", b"some plain prose\n", "line 1"),
        ("v.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "Cannot read"),
        ("v.zip", b"no zip", "Cannot read"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / name, {"absent"}, commonest=10)


def test_a_wrong_member_lists_the_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        archive.writestr("wide.txt", TEXT)
    with pytest.raises(InputError, match=r"holds: wide\.txt"):
        read_vectors(tmp_path / "v.zip" / "other.txt", {"the"})


def test_tables_are_joined_with_zeros_for_missing_words():
    first = Vectors(["a", "b"], np.array([[1, 2], [3, 4]]))
    second = Vectors(["c", "a"], np.array([[5], [6]]))
    assert as_dict(side_by_side([first, second])) == {"a": [1, 2, 6], "b": [3, 4, 0], "c": [0, 0, 5]}
