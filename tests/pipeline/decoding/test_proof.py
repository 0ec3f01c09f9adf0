"""A JPEG whose data stops early is never kept, and a whole one always is."""

import numpy as np
import pytest
import simplejpeg

from pipeline.decoding import libjpeg, proof
from pipeline.decoding.jpeg import parse
from pipeline.decoding.screen import screen
from pipeline.networks.probe.pictures import cut_jpeg
from tests.pipeline.decoding import cuts
from tests.pipeline.decoding.shards import decoded
from tests.pipeline.oddities import NOISY
from tests.pipeline.pictures import encode, jpeg, scene


def test_no_cut_jpeg_is_kept_and_every_whole_one_is(device):
    faults, ways = cuts.main(1500, device)
    assert faults == [] and ways["DALI"] > ways["Pillow"] > 0


@pytest.mark.parametrize("quirk", cuts.QUIRKS)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_harmless_quirk_hides_no_cut_from_the_cpu_check(quirk, options):
    whole = cuts.QUIRKS[quirk](encode(NOISY, **options))
    items = decoded("cpu", [whole, whole[: len(whole) * 9 // 10] + b"\xff\xd9"], dali=False).items
    assert [item.status for item in items] == ["stored", "set_aside"]


def test_ordinary_baseline_files_need_no_decoding_on_the_cpu(device, monkeypatch):
    monkeypatch.setattr(libjpeg, "check", None)
    settings = [{"subsampling": n} for n in range(3)] + [{"restart_marker_rows": 1}, {"restart_marker_blocks": 7}]
    files = [encode(scene(n, 130 + 41 * n, 99), quality=80, **options) for n, options in enumerate(settings)]
    files += [encode(NOISY, optimize=True, quality=70), encode(scene(0).convert("L"), quality=80)]
    items, _, by_pillow = decoded(device, files)
    assert by_pillow == [] and {item.status for item in items} == {"stored"}


def test_an_earlier_pictures_pixels_do_not_prove_a_later_one():
    """A GPU's decoder leaves them where the data ran out, extra row and all."""
    whole = encode(NOISY)
    earlier = proof.with_extra_row(screen(whole).plain, "12345678" * 4)
    later = proof.with_extra_row(screen(cut_jpeg(whole)).plain, "87654321" * 4)
    strip = np.zeros((1, proof.STRIP_WIDTH, 3), np.uint8)
    last_line = simplejpeg.decode_jpeg(b"".join(earlier.pieces))[-1]
    strip[0, : len(last_line)] = last_line
    assert proof.spelled(strip, [earlier])[0] and not proof.spelled(strip, [later])[0]


def test_a_missing_restart_interval_is_noticed(device):
    data = jpeg(0, restart_marker_rows=1)
    shorter = data[: data.index(b"\xff\xd2")] + data[data.index(b"\xff\xd3") :]
    assert decoded(device, [shorter]).items[0].status == "set_aside"


@pytest.mark.parametrize("intervals", range(2, 10))
def test_a_harmless_warning_hides_no_missing_last_interval(intervals):
    whole = cuts.spare_bytes_inside(encode(scene(0, 32, 16 * (intervals + 1)), restart_marker_rows=1))
    shorter = whole[: parse(whole).last_restart] + b"\xff\xd9"
    assert [item.status for item in decoded("cpu", [whole, shorter]).items] == ["stored", "set_aside"]
