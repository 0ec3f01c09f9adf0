"""Screening and decoding give Pillow's pixels, whichever decoder a picture goes to."""

import io
import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from pipeline.decoding import batch, pillow, proof, srgb
from pipeline.decoding.screen import screen
from pipeline.items import Refusal
from tests.pipeline import oddities
from tests.pipeline.decoding.shards import decoded
from tests.pipeline.pictures import encode, jpeg, scene

PLAIN, OTHER = oddities.plain_jpegs(), oddities.other_pictures()
SCREENED, UNDECODABLE = oddities.refused_by_the_screen(), oddities.refused_by_the_decoder()


@pytest.fixture(autouse=True)
def pillow_settings():
    with pillow.settings():
        yield


def pillows_own(data, side):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB").resize((side, side), Image.Resampling.BILINEAR))


def error(pixels, image):
    return np.abs(
        pixels - np.asarray(image.convert("RGB").resize(pixels.shape[:2], Image.Resampling.BILINEAR), float)
    ).mean()


@pytest.mark.parametrize("name", [*PLAIN, *OTHER])
def test_the_screen_sends_only_plain_jpegs_to_dali(name):
    assert bool(screen((PLAIN | OTHER)[name][0]).plain) == (name in PLAIN)


@pytest.mark.parametrize("dali", [True, False])
def test_every_odd_picture_is_decoded_right_in_one_batch(device, dali):
    cases = PLAIN | OTHER
    items, pixels, _ = decoded(device, [data for data, _ in cases.values()], dali=dali)
    assert {name: item.reason for name, item in zip(cases, items, strict=True) if item.reason} == {}
    errors = {name: error(row, image) for (name, (_, image)), row in zip(cases.items(), pixels, strict=True)}
    assert {name: value for name, value in errors.items() if value > 2.5} == {}


@pytest.mark.parametrize("side", [224, 299])
def test_a_framed_picture_has_pillows_pixels_up_to_its_border(device, side):
    chance = random.Random(0)
    sizes = [(side - 2, side - 2), *((chance.randint(16, 2500), chance.randint(16, 1500)) for _ in range(12))]
    pages = [ImageOps.expand(scene(n, *size).convert("L"), 1 + n % 3, 255 * (n % 2)) for n, size in enumerate(sizes)]
    files = [encode(page) for page in pages]
    for data, pixels in zip(files, decoded(device, files, side)[1], strict=True):
        expected = pillows_own(data, side)
        assert np.abs(pixels.astype(int) - expected).max() <= 2


def test_a_resize_is_rounded_as_pillow_rounds_it():
    sizes = [(500, 333), (333, 500), (1280, 720), (640, 480), (1024, 768)]
    files = [encode(scene(n, *size)) for n, size in enumerate(sizes)]
    expected = [pillows_own(data, 224) for data in files]
    assert (decoded("cpu", files)[1] != expected).mean() < 0.05  # near-ties remain; one pass differs in over a tenth


@pytest.mark.parametrize("band_pixels", [srgb.BAND_PIXELS, 20_000])
def test_the_quick_decoders_and_resize_give_pillows_pixels(band_pixels, monkeypatch):
    monkeypatch.setattr(srgb, "BAND_PIXELS", band_pixels)
    chance = random.Random(0)
    for number, kind in enumerate(["PNG", "WEBP", "JPEG", "GIF"] * 3):
        data = encode(scene(number, chance.randint(1, 900), chance.randint(1, 900)), kind)
        (found,) = pillow.resized(data, screen(data), [224])
        difference = np.abs(found.astype(int) - pillows_own(data, 224))
        assert difference.max() <= 1 and difference.mean() < 0.05


@pytest.mark.parametrize("height", [16, 224, 256, 432])
def test_the_extra_row_leaves_no_colour_in_the_picture(device, height):
    picture = Image.new("RGB", (256, height), "blue")
    picture.paste("yellow", (216, 0, 256, height))
    data = encode(picture)
    assert np.abs(decoded(device, [data]).pixels[0].astype(int) - pillows_own(data, 224)).max() <= 3


def test_a_batch_of_strips_is_cut_by_the_memory_that_resizing_them_takes():
    strip = screen(encode(scene(0, 16, 16_384))).plain
    batches = list(batch.batches([batch.DaliInput(0, strip, proof.without_extra_row(strip))] * 256, [224]))
    assert sum(map(len, batches)) == 256
    assert max(map(len, batches)) * 16_384 * 224 * 3 * 4 <= batch.BATCH_DECODED_BYTES


@pytest.mark.parametrize("name", SCREENED)
def test_the_screen_refuses_with_no_help_from_a_decoder(name):
    data, reason = SCREENED[name]
    with pytest.raises(Refusal) as refusal:
        screen(data)
    assert str(refusal.value).startswith(reason)


@pytest.mark.parametrize("name", UNDECODABLE)
def test_a_file_that_fails_in_the_decoder_costs_its_neighbours_nothing(name, device):
    data, reason = UNDECODABLE[name]
    good = [jpeg(number) for number in range(4)]
    items, pixels, _ = decoded(device, [*good[:3], data, good[3]])
    assert [item.status for item in items] == ["stored"] * 3 + ["set_aside", "stored"]
    assert items[3].reason.startswith(reason)
    np.testing.assert_array_equal(pixels[[0, 1, 2, 4]], decoded(device, good)[1])


def test_pixels_do_not_depend_on_the_batch(device, monkeypatch):
    files = [encode(scene(n, 90 + 37 * n, 400 - 11 * n), progressive=n % 3 == 0) for n in range(20)]
    whole = decoded(device, files)[1]
    monkeypatch.setattr(batch, "BATCH_DECODED_BYTES", 4_000_000)
    np.testing.assert_array_equal(decoded(device, files[::-1])[1], whole[::-1])


def test_a_script_that_lets_pillow_load_truncated_files_changes_nothing(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pillow.settings():
        assert decoded("cpu", [UNDECODABLE["cut GIF"][0]])[0][0].status == "set_aside"
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_no_prefix_of_a_jpeg_passes_the_screen():
    for data in (oddities.with_thumbnail(jpeg(0)), jpeg(0, progressive=True), jpeg(0, restart_marker_rows=1)):
        for length in range(len(data)):
            with pytest.raises(Refusal):
                screen(data[:length])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_progressive_jpeg_that_ends_before_its_last_scan_is_refused(mode):
    data = encode(scene(0).convert(mode), progressive=True)
    assert screen(data).plain
    for length in range(data.rindex(b"\xff\xda")):
        with pytest.raises(Refusal):
            screen(data[:length] + b"\xff\xd9")


@pytest.mark.parametrize(
    ("bands", "plain"),
    [
        ([(1, 1, 5), (2, 1, 63), (3, 1, 63), (1, 6, 63)], True),
        ([(1, 1, 63), (2, 1, 63), (3, 1, 63)], True),
        ([(2, 1, 63), (3, 1, 63), (1, 1, 63)], False),  # a cut in the last scan would leave flat blocks
    ],
)
def test_progressive_scans_with_no_refinement(bands, plain):
    data = jpeg(0, progressive=True)
    scans = [(1, 0, 0), (2, 0, 0), (3, 0, 0), *bands]
    body = b"".join(
        b"\xff\xda\0\x08" + bytes([1, part, 0, first, last, 0]) + b"data" * 9 for part, first, last in scans
    )
    assert bool(screen(data[: data.index(b"\xff\xda")] + body + b"\xff\xd9").plain) == plain


@pytest.mark.timeout(120)
def test_mangled_files_are_screened_or_refused_and_nothing_else():
    chance, passed = random.Random(0), 0
    seeds = [data for data, _ in (PLAIN | OTHER).values() if len(data) < 100_000]
    for _ in range(5000):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(min(len(data), chance.choice([40, 700, 10**6])) + 1)
            data[at : at + chance.choice([0, 1, 1, 2, 50])] = chance.choice(
                [b"", b"\xff", b"\0\0", chance.randbytes(2)]
            )
        with suppress(Refusal):
            header = screen(bytes(data))
            assert header.width > 0 and header.height > 0
            if header.plain and not header.progressive:
                proof.with_extra_row(header.plain, "0" * 32)
                assert not header.plain.restart_interval or proof.has_every_interval(header.plain) in (True, False)
            passed += 1
    assert 0 < passed < 5000
