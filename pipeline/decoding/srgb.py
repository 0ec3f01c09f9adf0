"""Converting a decoded picture of any mode to 8-bit sRGB, with its transparent parts over white."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from pipeline.decoding import code_points, colour
from pipeline.items import Refusal

BAND_PIXELS = 4_000_000
GRAY_MODES = ("1", "L", "LA", "La")


def bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield each band of rows after its top. Converting a huge picture whole would take several copies of it."""
    band_rows = max(1, BAND_PIXELS // image.width)
    if band_rows >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, band_rows):
        bottom = min(top + band_rows, image.height)
        yield top, image.crop((0, top, image.width, bottom))


def white_level(image: Image.Image) -> float | None:
    """The value of white in a gray picture of over 8 bits, which Pillow's `convert` would clip. None for others."""
    if not image.mode.startswith(("I", "F")):
        return None
    brightest = max(np.asarray(band).max() for _, band in bands(image))
    if image.mode == "F":
        return 1.0 if brightest <= 1 else 255.0
    holds_8_bit_values = image.mode == "I" and image.format == "TIFF" and brightest <= 255
    return 255.0 if holds_8_bit_values else 65535.0


def convert(image: Image.Image, white: float | None, primaries: int | None) -> Image.Image:
    """Convert a picture or one of its bands. `white` is the whole picture's `white_level`."""
    profile = image.info.get("icc_profile")
    if white is not None:
        image = _to_8_bits(image, white)
    colour_mode = _colour_mode(image)
    alpha = None
    if image.has_transparency_data:
        image = _in_mode(image, "RGBA")
        alpha = image.getchannel("A")

    image = _in_mode(image, colour_mode)
    if profile and isinstance(profile, bytes):
        transform = colour.transform_to_srgb(profile, colour_mode)
        if transform:
            image = transform.apply(image)
    image = _in_mode(image, "RGB")
    if primaries is not None:
        image = code_points.to_srgb(image, primaries)
    return image if alpha is None else _over_white(image, alpha)


def _colour_mode(image: Image.Image) -> str:
    """The mode, without alpha or a palette, that the picture's ICC profile applies to."""
    if image.mode in GRAY_MODES:
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Unlike Pillow's `convert`, it does not copy a picture that is in this mode already."""
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise Refusal("unsupported format: its values have no standard range")
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _over_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    least_alpha, _ = alpha.getextrema()
    if least_alpha == 255:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page
