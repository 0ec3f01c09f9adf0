"""Small copies of pictures, to embed in an HTML report."""

import base64
import io

import numpy as np
from PIL import Image

from pipeline.decoding import pillow
from pipeline.decoding.screen import screen


def thumbnail(data: bytes, side: int) -> Image.Image:
    """The upright sRGB picture in a file's bytes, at most `side` pixels each way. A broken file raises Refusal.

    Call it within `pillow.settings()`, which one thread must enter for all.
    """
    picture = pillow.picture(data, screen(data))
    picture.thumbnail((side, side))
    return picture


def data_url(picture: Image.Image) -> str:
    # Only the pixels are copied: Pillow would carry a JPEG's comment over into a page that gets passed around.
    pixels = Image.fromarray(np.asarray(picture))
    buffer = io.BytesIO()
    pixels.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
