"""Decoding on the CPU, for every picture that DALI does not take. It defines what the right pixels are."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress

import imagecodecs
import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image, ImageFile, PngImagePlugin
from PIL.TiffImagePlugin import SUBIFD, TiffImageFile

from pipeline.decoding import code_points, colour, exif, jpeg, libjpeg, png, zeros
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

BAND_PIXELS = 4_000_000
QUICK_PIXELS = 32_000_000  # the quick decoders make several copies
SUBFILE_TYPE, REDUCED, MOST_THUMBNAILS = 254, 1, 20  # a TIFF tag, and its bit for a smaller copy of another page
BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))


@contextmanager
def settings() -> Iterator[None]:
    """Pillow's process-wide switches as a run needs them; training scripts often set them otherwise."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = formats.MAX_PIXELS, False
    PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20  # editors leave megabytes of history
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = before


def _open(data: bytes, kind: str) -> Image.Image:
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    image = Image.open(io.BytesIO(data), formats=[kind])
    if isinstance(image, TiffImageFile):
        _pass_over_thumbnails(image)
    return image


def _pass_over_thumbnails(image: TiffImageFile) -> None:
    with suppress(EOFError):
        while image.tag_v2.get(SUBFILE_TYPE, 0) & REDUCED and image.tell() < MOST_THUMBNAILS:
            if SUBIFD in image.tag_v2:  # the picture is there, as Nikon and Sony have it
                raise Refusal(formats.CAMERA_RAW)
            image.seek(image.tell() + 1)


@contextmanager
def as_refusals(kind: str) -> Iterator[None]:
    """Turn a decoder's complaints into reasons."""
    try:
        yield
    except (Refusal, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise Refusal(f"too large: the limit is {formats.MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Refusal(f"corrupt: its {kind} header is unreadable") from None
    except Exception as error:  # decoders raise nearly anything on bad bytes
        message = " ".join(str(error).split())
        if "out of memory" in message.lower() or "memory allocation" in message.lower():
            raise MemoryError(message) from error
        raise Refusal(f"{'truncated' if 'truncated' in message.lower() else 'corrupt'}: {message}") from None


def header(data: bytes, kind: str) -> Header:
    with as_refusals(kind):
        image = _open(data, kind)
        formats.check_pixels(*image.size)
        zeros.check(image, data)
        primaries = code_points.wide_primaries(data, kind, has_profile=bool(image.info.get("icc_profile")))
        return Header(kind, *image.size, _orientation(image), primaries=primaries)


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn the picture themselves
        return 1
    data = image.info.get("exif")
    return exif.orientation(data) if isinstance(data, bytes) else 1


def _load(data: bytes, header: Header) -> tuple[Image.Image, int]:
    """The first frame as it is stored, and its orientation."""
    if header.format == "JPEG":
        parsed = jpeg.parse(data)
        pixels = libjpeg.pixels(parsed)
        image = Image.open(io.BytesIO(parsed.tidy_copy()), formats=["JPEG"]) if pixels is None else _image_of(pixels)
        image.info["icc_profile"] = parsed.profile
        return image, header.orientation
    image = _open(data, header.format)
    if (pixels := _quickly_decoded(image, data)) is None:
        image.load()
        return image, _orientation(image)  # a PNG's may come after its pixels
    quick = _image_of(pixels)
    quick.info = image.info
    return quick, header.orientation


def _image_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _quickly_decoded(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Ordinary PNG and WebP pictures, faster than Pillow. Pillow has the last word on all that fail."""
    if image.mode not in ("RGB", "RGBA") or getattr(image, "is_animated", False):
        return None
    if image.width * image.height > QUICK_PIXELS:
        return None
    with suppress(imagecodecs.DeflateError, imagecodecs.SpngError, imagecodecs.WebpError):
        if image.format == "PNG":
            return png.pixels(data)
        if image.format == "WEBP":
            return imagecodecs.webp_decode(data)
    return None


def _white_level(image: Image.Image) -> float | None:
    """For deep gray, which `convert` would clip."""
    if not image.mode.startswith(("I", "F")):
        return None
    brightest = max(np.asarray(band).max() for _, band in _bands(image))
    if image.mode == "F":
        return 1.0 if brightest <= 1 else 255.0
    return 255.0 if image.mode == "I" and image.format == "TIFF" and brightest <= 255 else 65535.0


def _eight_bit(image: Image.Image, white: float) -> Image.Image:
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise Refusal("unsupported format: its values have no standard range")
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _srgb_over_white(image: Image.Image, white: float | None, primaries: int | None) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if white is not None:
        image = _eight_bit(image, white)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image if image.mode == mode else image.convert(mode)
    if profile and isinstance(profile, bytes) and (transform := colour.to_srgb(profile, mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if primaries is not None:
        image = code_points.to_srgb(image, primaries)
    if alpha is None or alpha.getextrema()[0] == 255:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """The top and the pixels of each band of rows. Converting a huge picture whole would take several copies of it."""
    rows = max(1, BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        bottom = min(top + rows, image.height)
        yield top, image if rows >= image.height else image.crop((0, top, image.width, bottom))


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    turns = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
    for turn in compress(turns, exif.UPRIGHT.get(orientation, ())):
        image = image.transpose(turn)
    return image


def _resize(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow's bilinear filter, with vector instructions."""
    result = Image.new("RGB", (width, height))
    Resizer().resize_pil(image, result, BILINEAR)
    return result


def picture(data: bytes, header: Header) -> Image.Image:
    """The first frame at full size: upright, sRGB, over white. Raises Refusal if it cannot be decoded."""
    with as_refusals(header.format):
        image, orientation = _load(data, header)
        return _upright(_srgb_over_white(image, _white_level(image), header.primaries), orientation)


def resized(data: bytes, header: Header, sides: Sequence[int]) -> list[np.ndarray]:
    """That picture as squares. They are resized across and then down, as Pillow does it."""
    with as_refusals(header.format):
        return _squares(*_load(data, header), header.primaries, sides)


def resized_image(image: Image.Image, sides: Sequence[int]) -> list[np.ndarray]:
    """The same for a caller's own picture, with the orientation and the colour profile that its `info` has."""
    with as_refusals(image.format or image.mode):
        formats.check_pixels(*image.size)
        if 0 in image.size:
            raise Refusal("empty")
        image.load()
        return _squares(image, _orientation(image), None, sides)


def _squares(image: Image.Image, orientation: int, primaries: int | None, sides: Sequence[int]) -> list[np.ndarray]:
    white = _white_level(image)
    narrow = {side: Image.new("RGB", (side, image.height)) for side in sides}
    for top, band in _bands(image):
        band = _srgb_over_white(band, white, primaries)
        for side in sides:
            narrow[side].paste(_resize(band, side, band.height), (0, top))
    return [np.array(_upright(_resize(narrow[side], side, side), orientation)) for side in sides]
