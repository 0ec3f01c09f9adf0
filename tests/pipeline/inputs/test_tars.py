"""A damaged tar is never taken for whole, and never gives a wrong picture."""

import io
import os
import random

import pytest

from pipeline.inputs import read
from pipeline.inputs.archives import tars
from pipeline.inputs.archives.damage import CUT_OFF
from pipeline.items import File, Span
from tests.pipeline.inputs.containers import COMPRESSORS, listed, outcomes, plain_tar
from tests.pipeline.pictures import jpeg

PHOTOS = {f"{number}.jpg": jpeg(number) for number in range(12)}
TAR = plain_tar(PHOTOS)
STARTS = [TAR.index(data) - 512 for data in PHOTOS.values()]
LATER = {"later.jpg": jpeg(20)}


def pictures(found):
    return {name: data for name, data in found.items() if isinstance(data, bytes)}


def zeroed(data, start, stop):
    return data[:start] + bytes(stop - start) + data[stop:]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_tars_may_be_in_several_streams_and_padded(suffix, tmp_path):
    compress = COMPRESSORS[suffix]
    for data in compress(TAR), compress(TAR) + bytes(9000), compress(TAR[:7000]) + compress(TAR[7000:]):
        assert outcomes(tmp_path, f"a.tar.{suffix}", data) == PHOTOS
    found = outcomes(tmp_path, f"a.tar.{suffix}", compress(TAR) + b"a stream that lost its start")
    assert found.pop("").startswith("corrupt") and found == PHOTOS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_no_changed_bit_gives_a_wrong_picture(suffix, tmp_path):
    chance, whole = random.Random(0), COMPRESSORS[suffix](TAR)
    for at in [*chance.sample(range(10, len(whole)), 15), *range(len(whole) - 60, len(whole), 6)]:
        damaged = bytearray(whole)
        damaged[at] ^= 1 << chance.randrange(8)
        found = outcomes(tmp_path, f"a.tar.{suffix}", damaged)
        assert pictures(found).items() <= PHOTOS.items()
        assert found == PHOTOS or found[""].startswith(("corrupt", "truncated"))


@pytest.mark.parametrize(("suffix", "checksum_at"), [("gz", -8), ("bz2", 10), ("xz", -28), ("zst", -2)])
def test_each_member_under_a_failed_checksum_is_set_aside(suffix, checksum_at, tmp_path):
    """So its row replaces one that an earlier run stored."""
    damaged = bytearray(COMPRESSORS[suffix](TAR))
    damaged[checksum_at] ^= 1
    found = outcomes(tmp_path, f"a.tar.{suffix}", damaged)
    assert list(found) == [*PHOTOS, ""] and all(reason.startswith("corrupt") for reason in found.values())


def test_a_failed_checksum_is_known_before_the_first_member_that_it_covers(tmp_path):
    """So a run that is interrupted has no such member to keep."""
    damaged = bytearray(COMPRESSORS["gz"](TAR))
    damaged[-8] ^= 1
    items = read.read([listed(tmp_path, "a.tgz", COMPRESSORS["gz"](plain_tar(LATER)) + damaged)])
    assert next(items).data == LATER["later.jpg"]
    assert next(items).reason == "corrupt: its archive fails the gzip check"
    assert not any(item.data for item in items)


@pytest.mark.parametrize("suffix", ["gz", "xz"])
@pytest.mark.parametrize("zeros", [0, 300_000])
def test_a_cut_compressed_tar_keeps_its_whole_members_even_if_preallocated(suffix, zeros, tmp_path):
    whole = COMPRESSORS[suffix](TAR)
    for at in random.Random(0).sample(range(len(whole) // 2, len(whole)), 5):
        found = outcomes(tmp_path, f"a.tar.{suffix}", whole[:at] + bytes(zeros))
        assert found[""] == CUT_OFF
        assert len(pictures(found)) >= 5 and pictures(found).items() <= PHOTOS.items()


@pytest.mark.parametrize(("first", "stop"), [(0, 2), (3, 4), (2, 9)])
def test_zeros_in_place_of_members_are_reported_and_the_others_kept(first, stop, tmp_path):
    found = outcomes(tmp_path, "a.tar", zeroed(TAR, STARTS[first], STARTS[stop]))
    assert found.pop("").startswith("truncated: the archive has")
    assert list(found) == [name for number, name in enumerate(PHOTOS) if not first <= number < stop]


@pytest.mark.parametrize("written", [0, STARTS[4], STARTS[4] + 2000, STARTS[7] + 100])
def test_a_preallocated_tar_that_was_cut_is_reported(written, tmp_path):
    assert outcomes(tmp_path, "a.tar", zeroed(TAR, written, len(TAR)))[""].startswith(("truncated", "corrupt"))


def test_a_cut_inside_a_member_is_not_taken_for_a_large_record(tmp_path):
    found = outcomes(tmp_path, "a.tar", TAR[: STARTS[4] + 2000].ljust(1 << 20, b"\0"))
    assert found[""].startswith("truncated")


@pytest.mark.parametrize("factors", [(20, 20, 20), (1, 20, 1), (2048, 1, 126), (20, 1000, 512)])
def test_concatenated_tars_of_any_usual_blocking_pass_whole_and_in_spans(factors, tmp_path):
    parts = [{f"{part}/{name}": data for name, data in PHOTOS.items()} for part in range(3)]
    file = listed(tmp_path, "a.tar", b"".join(map(plain_tar, parts, factors)))
    for cuts in [], list(read.cuts(file, 20_000)):
        spans = [file._replace(span=span) for span in map(Span, [0, *cuts], [*cuts, None])]
        assert [item.data for item in read.read(spans)] == [*PHOTOS.values()] * 3


def test_the_zeros_of_a_sparse_tar_are_not_read(tmp_path):
    class Counting(io.FileIO):
        total = 0

        def readinto(self, buffer):
            self.total += len(buffer)
            assert self.total < 1 << 20
            return super().readinto(buffer)

    with open(tmp_path / "a.tar", "wb") as file:
        file.write(TAR[: STARTS[2]])
        file.seek(1 << 36, os.SEEK_CUR)
        file.write(TAR[STARTS[2] : STARTS[4]])
        file.truncate(file.tell() + (1 << 36))
    with io.BufferedReader(Counting(tmp_path / "a.tar")) as stream:
        found = list(tars.members(File("", "a.tar", 0, 0, 0), stream))
    assert [item.data or item.reason[:9] for item in found] == [
        *(jpeg(0), jpeg(1), "truncated"),
        *(jpeg(2), jpeg(3), "truncated"),
    ]
