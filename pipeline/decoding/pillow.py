"""Decoding on the CPU, for every picture that DALI does not take. Its pixels are the reference for DALI's."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image, ImageFile, PngImagePlugin
from PIL.TiffImagePlugin import SUBIFD, TiffImageFile

from pipeline.decoding import code_points, exif, jpeg, libjpeg, png, srgb, zeros
from pipeline.inputs import formats
from pipeline.items import Header, Refusal

MAX_PNG_TEXT_BYTES = 32 << 20  # editors leave megabytes of history
SUBFILE_TYPE_TAG = 254  # of a TIFF page
THUMBNAIL_FLAG = 1  # in that tag: the page is a smaller copy of another
MOST_THUMBNAILS = 20
BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))


@contextmanager
def settings() -> Iterator[None]:
    """Set Pillow's process-wide options as a run needs them, for a while. Training scripts often change them."""
    max_pixels = Image.MAX_IMAGE_PIXELS
    load_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
    max_text = PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS = formats.MAX_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_TEXT_BYTES
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = max_pixels
        ImageFile.LOAD_TRUNCATED_IMAGES = load_truncated
        PngImagePlugin.MAX_TEXT_CHUNK = max_text


@contextmanager
def as_refusals(image_format: str) -> Iterator[None]:
    """Turn a decoder's errors into Refusal, or into MemoryError where memory ran out."""
    try:
        yield
    except (Refusal, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise Refusal(f"too large: the limit is {formats.MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Refusal(f"corrupt: its {image_format} header is unreadable") from None
    except Exception as error:  # decoders raise nearly anything on bad bytes
        message = " ".join(str(error).split())
        if "out of memory" in message.lower() or "memory allocation" in message.lower():
            raise MemoryError(message) from error
        kind = "truncated" if "truncated" in message.lower() else "corrupt"
        raise Refusal(f"{kind}: {message}") from None


def header(data: bytes, image_format: str) -> Header:
    """Read the header of a picture that is not a JPEG. Raises Refusal if it shows that the picture is unusable."""
    with as_refusals(image_format):
        image = _open(data, image_format)
        formats.check_pixels(image.width, image.height)
        zeros.check_bitmap(image, data)
        primaries = code_points.wide_primaries(data, image_format, has_profile=bool(image.info.get("icc_profile")))
        return Header(image_format, image.width, image.height, _orientation(image), primaries=primaries)


def picture(data: bytes, header: Header) -> Image.Image:
    """The first frame at full size: upright, sRGB, over white. Raises Refusal if it cannot be decoded."""
    with as_refusals(header.format):
        image, orientation = _load(data, header)
        image = srgb.convert(image, srgb.white_level(image), header.primaries)
        return _upright(image, orientation)


def resized(data: bytes, header: Header, sides: Sequence[int]) -> list[np.ndarray]:
    """That picture as a square of each side."""
    with as_refusals(header.format):
        image, orientation = _load(data, header)
        return _squares(image, orientation, header.primaries, sides)


def resized_image(image: Image.Image, sides: Sequence[int]) -> list[np.ndarray]:
    """The same for a caller's own picture, with the orientation and the colour profile that its `info` has."""
    with as_refusals(image.format or image.mode):
        formats.check_pixels(image.width, image.height)
        if 0 in image.size:
            raise Refusal("empty")
        image.load()
        return _squares(image, _orientation(image), primaries=None, sides=sides)


def _open(data: bytes, image_format: str) -> Image.Image:
    if image_format == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    image = Image.open(io.BytesIO(data), formats=[image_format])
    if isinstance(image, TiffImageFile):
        _skip_thumbnails(image)
    return image


def _skip_thumbnails(image: TiffImageFile) -> None:
    with suppress(EOFError):
        while image.tag_v2.get(SUBFILE_TYPE_TAG, 0) & THUMBNAIL_FLAG and image.tell() < MOST_THUMBNAILS:
            if SUBIFD in image.tag_v2:  # the picture is there, as Nikon and Sony have it
                raise Refusal(formats.CAMERA_RAW)
            image.seek(image.tell() + 1)


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn the picture themselves
        return exif.AS_STORED
    data = image.info.get("exif")
    return exif.orientation(data) if isinstance(data, bytes) else exif.AS_STORED


def _load(data: bytes, header: Header) -> tuple[Image.Image, int]:
    """The first frame as it is stored, and its orientation."""
    if header.format == "JPEG":
        return _load_jpeg(data), header.orientation
    image = _open(data, header.format)
    pixels = png.decode_if_faster(data, image.width * image.height) if header.format == "PNG" else None
    if pixels is None:
        image.load()
        return image, _orientation(image)  # a PNG's may come after its pixels
    decoded = Image.fromarray(pixels)
    decoded.info = image.info
    return decoded, header.orientation


def _load_jpeg(data: bytes) -> Image.Image:
    parsed = jpeg.parse(data)
    pixels = libjpeg.checked_pixels(parsed)
    if pixels is None:
        image: Image.Image = Image.open(io.BytesIO(parsed.clean_copy()), formats=["JPEG"])
    else:
        is_gray = pixels.shape[-1] == 1
        image = Image.fromarray(pixels[..., 0] if is_gray else pixels)
    image.info["icc_profile"] = parsed.profile
    return image


def _squares(image: Image.Image, orientation: int, primaries: int | None, sides: Sequence[int]) -> list[np.ndarray]:
    """Resize across and then down, as Pillow does. The first step goes band by band."""
    white = srgb.white_level(image)
    narrow = {side: Image.new("RGB", (side, image.height)) for side in sides}
    for top, band in srgb.bands(image):
        band = srgb.convert(band, white, primaries)
        for side in sides:
            narrow[side].paste(_resize(band, side, band.height), (0, top))
    squares = [_resize(narrow[side], side, side) for side in sides]
    return [np.array(_upright(square, orientation)) for square in squares]


def _resize(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow's bilinear filter, with vector instructions."""
    result = Image.new("RGB", (width, height))
    Resizer().resize_pil(image, result, BILINEAR)
    return result


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    correction = exif.CORRECTIONS.get(orientation)
    if correction is None:
        return image
    if correction.swap_axes:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    if correction.flip_top_bottom:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if correction.flip_left_right:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image
