"""Files that a decoder would turn into the wrong picture without a word."""

import io
import random
import struct
import zlib
from itertools import islice

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from pipeline.decoding import code_points, pillow, png
from pipeline.decoding.screen import screen
from pipeline.inputs.formats import why_not_an_image
from pipeline.items import Refusal
from tests.pipeline.oddities import NOISY, PHOTO, RGB
from tests.pipeline.pictures import encode, scene


def picture(data):
    with pillow.settings():
        return np.asarray(pillow.picture(data, screen(data)))


def tiff(*pages):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        for pixels, options in pages:
            file.write(pixels, metadata=None, **options)
    return buffer.getvalue()


THUMBNAIL = RGB[::8, ::8], {"photometric": "rgb", "subfiletype": 1}
SENSOR = RGB[..., 0].astype(np.uint16), {"photometric": "cfa"}
RAW = {
    "DNG": tiff((RGB, {"photometric": "rgb", "extratags": [(50706, "B", 4, (1, 4, 0, 0))]})),
    "NEF": tiff((THUMBNAIL[0], THUMBNAIL[1] | {"subifds": 1}), SENSOR),
    "PEF": tiff(SENSOR),
    "CR2": b"II*\0\x10\0\0\0CR\2\0" + bytes(99),
}


@pytest.mark.parametrize("name", RAW)
def test_a_camera_raw_is_named_as_one(name):
    with pytest.raises(Refusal, match="unsupported format: camera RAW"):
        screen(RAW[name])


@pytest.mark.parametrize("head", [b"\0\0\0\x18ftypcrx ", b"IIRO\x08\0", b"IIU\0\x18\0", b"FUJIFILMCCD-RAW 0201"])
def test_so_is_one_that_is_no_tiff(head):
    assert str(why_not_an_image(head, "photo")) == "unsupported format: camera RAW"


def test_a_tiff_that_begins_with_a_thumbnail_gives_its_full_page():
    np.testing.assert_array_equal(picture(tiff(THUMBNAIL, (RGB, {"photometric": "rgb"}))), RGB)


def test_a_lone_thumbnail_and_a_bigtiff_are_no_camera_raw():
    np.testing.assert_array_equal(picture(tiff(THUMBNAIL)), THUMBNAIL[0])
    # Read as a classic TIFF's tags, these pixels would all give a DNG's version.
    pixels = np.full((600, 600), 50706, np.uint16)
    tifffile.imwrite(buffer := io.BytesIO(), pixels, bigtiff=True)
    assert picture(buffer.getvalue()).shape == (600, 600, 3)


def with_code_points(kind, pixels, primaries, transfer):
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return encode(pixels, kind, pnginfo=chunks)
    pillow_heif.register_heif_opener()
    data = encode(pixels, kind, quality=100)
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


@pytest.mark.parametrize("kind", ["PNG", "HEIF", "AVIF"])
def test_hdr_is_refused_and_a_wide_gamut_is_converted(kind):
    for transfer, name in ((16, "PQ"), (18, "HLG")):
        with pytest.raises(Refusal, match=rf"unsupported format: HDR \({name}"):
            screen(with_code_points(kind, RGB, 9, transfer))
    # sRGB's pure red and green, as Display P3 has them.
    for in_p3, in_srgb in (((234, 51, 35), (255, 0, 0)), ((117, 251, 76), (0, 255, 0))):
        flat = np.full((64, 64, 3), in_p3, np.uint8)
        assert np.abs(picture(with_code_points(kind, flat, 12, 13))[9, 9] - np.array(in_srgb)).max() <= 12
        assert np.abs(picture(with_code_points(kind, flat, 1, 13))[9, 9] - np.array(in_p3)).max() <= 2


def test_the_colour_of_a_second_item_is_not_the_pictures():
    def box(name, body):
        return struct.pack(">I4s", 8 + len(body), name) + body

    colours = box(b"colr", b"nclx\0\x09\0\x10") + box(b"colr", b"nclx\0\x0c\0\x0d")
    properties = box(b"ipco", colours) + box(b"ipma", struct.pack(">IIHBBHBB", 0, 2, 1, 1, 1, 2, 1, 0x82))
    data = box(b"meta", bytes(4) + box(b"pitm", struct.pack(">IH", 0, 2)) + box(b"iprp", properties))
    assert code_points.wide_primaries(data, "HEIF", has_profile=False) == 12


WRITERS = {
    "BMP": lambda pixels: encode(pixels, "BMP"),
    "gray BMP": lambda pixels: encode(pixels[..., 0], "BMP"),
    "PPM": lambda pixels: encode(pixels, "PPM"),
    "TIFF": lambda pixels: encode(pixels, "TIFF"),
    "TIFF in strips": lambda pixels: tiff((pixels, {"rowsperstrip": 7})),
    "TIFF in tiles": lambda pixels: tiff((pixels, {"tile": (64, 80)})),
    "16-bit TIFF": lambda pixels: tiff((pixels[..., 0].astype(np.uint16) * 257, {})),
    **{f"{name} TIFF": lambda p, name=name: tiff((p, {"compression": name})) for name in ("lzw", "zlib", "packbits")},
    "JPEG TIFF": lambda pixels: tiff((pixels, {"compression": "jpeg"})),
    "lossless WebP": lambda pixels: encode(pixels, "WEBP", lossless=True),
    "animated WebP": lambda pixels: encode(pixels, "WEBP", save_all=True, append_images=[Image.new("RGB", (160, 128))]),
    "JPEG 2000": lambda pixels: encode(pixels, "JPEG2000"),
    "GIF": lambda pixels: encode(pixels, "GIF"),
}
BUSY = np.clip(np.asarray(scene(4, 160, 128)) + (NOISY - RGB)[:1, :160] % 16 + 30.0, 0, 255).astype(np.uint8)


@pytest.mark.parametrize("name", WRITERS)
def test_a_download_that_stopped_and_left_zeros_is_refused(name):
    data, chance, kept = WRITERS[name](BUSY), random.Random(0), 0
    for _ in range(40):
        try:
            picture(data[: chance.randrange(len(data) // 4, len(data) * 3 // 4)].ljust(len(data), b"\0"))
            kept += 1
        except Refusal as refusal:
            assert str(refusal).startswith(("truncated", "corrupt"))
    # Zeros that begin at a row's end cannot be told from a black border.
    assert kept <= (8 if "BMP" in name or name in ("PPM", "TIFF", "16-bit TIFF") or " in " in name else 0)


def dark_pictures():
    mask = Image.new("RGB", (160, 128))
    ImageDraw.Draw(mask).polygon([(0, 20), (160, 20), (160, 90), (0, 91)], "white")
    yield from (mask, ImageOps.flip(mask), Image.new("RGB", (160, 128)))
    yield from (ImageOps.pad(PHOTO.resize(size), (160, 128)) for size in ((160, 80), (80, 128)))
    yield ImageOps.expand(PHOTO.resize((120, 88)), 20)
    yield from (PHOTO.resize((160, 90)).rotate(angle, expand=True).crop((0, -9, 160, 119)) for angle in (1, -1, 7))


@pytest.mark.parametrize("name", WRITERS)
def test_masks_and_letterboxed_pictures_are_kept(name):
    # Within one narrow tile, a slanted edge does look like a row that stops.
    for dark in islice(dark_pictures(), 6 if "tiles" in name else None):
        assert picture(WRITERS[name](np.asarray(dark))).shape == (128, 160, 3)


def test_a_side_has_a_limit_though_the_area_is_within_its_own():
    bmp, wide = encode(RGB[:1], "BMP"), bytearray(encode(RGB[:1], "PNG"))
    wide[16:20] = struct.pack(">I", 150_000_000)
    wide[29:33] = struct.pack(">I", zlib.crc32(wide[12:29]))
    for data in (bytes(wide), bmp[:18] + struct.pack("<I", 150_000_000) + bmp[22:]):
        with pytest.raises(Refusal, match=r"too large: .* a side"):
            screen(data)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_the_quick_way_to_a_pngs_pixels_is_exact_and_notices_a_changed_byte(mode):
    image = Image.fromarray(np.dstack([NOISY, NOISY[..., 0]])).convert(mode)
    data, chance = encode(image, "PNG"), random.Random(0)
    np.testing.assert_array_equal(png.decode(data), image)
    for at in chance.sample(range(100, len(data) - 100), 20):
        with pytest.raises(RuntimeError):
            png.decode(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_no_changed_bit_in_a_png_gives_a_wrong_picture(mode):
    """Pillow checks no checksum of the pixel data if it has all the rows before that data ends."""
    drawing = Image.new("RGB", (64, 48), "white")
    ImageDraw.Draw(drawing).ellipse((5, 5, 50, 40), "red", "blue")
    data = encode(drawing.convert(mode), "PNG")
    for at in range(data.index(b"IDAT") + 4, data.index(b"IEND") - 8):
        with pytest.raises(Refusal, match="corrupt"):
            picture(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])


def test_a_jpeg_that_pillow_cannot_open_has_the_same_reason_in_every_run():
    data = encode(RGB)
    precision = data.index(b"\xff\xc0") + 4
    with pytest.raises(Refusal, match=r"^corrupt: its JPEG header is unreadable$"):
        picture(data[:precision] + b"\7" + data[precision + 1 :])
