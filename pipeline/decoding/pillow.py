"""The Pillow path, for every picture that is not a plain JPEG. It defines what the right pixels are."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin

from pipeline.decoding import colour, exif, jpeg
from pipeline.inputs import formats
from pipeline.items import Header, Refusal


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


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Image.Image]:
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        yield Image.open(io.BytesIO(data), formats=[kind])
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
    with _opened(data, kind) as image:
        formats.check_pixels(*image.size)
        return Header(kind, *image.size, _orientation(image))


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn the picture themselves
        return 1
    data = image.info.get("exif")
    return exif.orientation(data) if isinstance(data, bytes) else 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep gray, which `convert` would clip."""
    values = np.asarray(image)
    if image.mode == "F":
        white = 1.0 if values.max() <= 1 else 255.0
    else:
        white = 255.0 if image.mode == "I" and image.format == "TIFF" and values.max() <= 255 else 65535.0
    if not 0 <= values.min() <= values.max() <= white:
        raise Refusal("unsupported format: its values have no standard range")
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _srgb_over_white(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image if image.mode == mode else image.convert(mode)
    if isinstance(profile, bytes) and (transform := colour.to_srgb(profile, mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is None or alpha.getextrema()[0] == 255:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def picture(data: bytes, header: Header) -> Image.Image:
    """The first frame at full size: upright, sRGB, over white. Raises Refusal if it cannot be decoded."""
    if header.format == "JPEG":
        jpeg.check_data(data)  # Pillow paints missing blocks gray and says nothing
    with _opened(data, header.format) as image:
        image.load()
        orientation = header.orientation if header.format == "JPEG" else _orientation(image)  # a PNG's may come last
        image = _srgb_over_white(image)
    swap, upside_down, mirrored = exif.UPRIGHT.get(orientation, (False, False, False))
    turns = Image.Transpose
    for wanted, turn in (
        (swap, turns.TRANSPOSE),
        (upside_down, turns.FLIP_TOP_BOTTOM),
        (mirrored, turns.FLIP_LEFT_RIGHT),
    ):
        image = image.transpose(turn) if wanted else image
    return image


def resized(data: bytes, header: Header, sides: list[int]) -> list[np.ndarray]:
    image = picture(data, header)
    return [np.array(image.resize((side, side), Image.Resampling.BILINEAR)) for side in sides]
