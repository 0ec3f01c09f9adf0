"""Draws the pictures of the start-up check. They are the same on every machine."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from pipeline.decoding import exif, jpeg, proof


def scene(seed: int, width: int, height: int) -> Image.Image:
    """Clouds of colour at several scales, which have a photo's mix of flat parts and detail."""
    random = np.random.RandomState(seed)  # numpy promises never to change this one's numbers
    total = np.zeros((height, width, 3))
    for cells, weight in ((3, 0.6), (9, 0.3), (27, 0.15), (81, 0.08)):
        coarse = Image.fromarray(random.randint(256, size=(cells, cells, 3)).astype(np.uint8))
        total += weight * np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def _encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def for_networks() -> list[bytes]:
    return [_encode(scene(seed, 224, 224), "BMP") for seed in (0, 1)]


def for_timm_models() -> list[bytes]:
    """A user's model is untested in low precision, so it also gets dark, drawn and chequered pictures."""
    dark = scene(1, 224, 224).point(lambda value: value // 10)
    drawn = Image.new("RGB", (224, 224), "white")
    drawn.paste(scene(2, 90, 70), (20, 20))
    pen = ImageDraw.Draw(drawn)
    pen.ellipse((130, 25, 200, 95), "red", "black", 3)
    for top in range(110, 210, 14):
        pen.line((20, top, 90 + top // 2, top), "black", 2)
    rows, columns = np.indices((224, 224)) // 3
    chequered = Image.fromarray((rows + columns) % 2 == 0).convert("RGB")
    return [_encode(image, "PNG") for image in (scene(0, 224, 224), dark, drawn, chequered)]


def whole_jpegs() -> dict[str, bytes]:
    """One JPEG of each kind that DALI is given, each of its own size."""
    turned = Image.Exif()
    turned[exif.ORIENTATION] = 6
    # Fine detail in a frame shows a resize that skips pixels or mishandles the edge.
    grain = np.random.RandomState(0).randint(256, size=(307, 451)).astype(np.uint8)
    grainy = Image.fromarray(grain.repeat(2, 0).repeat(2, 1))
    framed = ImageOps.expand(ImageOps.expand(grainy, 7, "white"), 1, "black")
    return {
        "4:2:0": _encode(scene(2, 322, 243), "JPEG", quality=90),
        "turned 4:4:4": _encode(scene(3, 150, 281), "JPEG", quality=90, subsampling=0, exif=turned),
        "optimised 4:2:2": _encode(scene(4, 257, 99), "JPEG", quality=90, subsampling=1, optimize=True),
        "gray": _encode(framed, "JPEG", quality=50),
        "restarting": _encode(scene(5, 201, 180), "JPEG", quality=90, restart_marker_rows=1),
        "progressive": _encode(scene(6, 240, 231), "JPEG", quality=90, progressive=True),
    }


def cut_jpeg(whole: bytes) -> bytes:
    """Half of the file and an end marker, cut where nothing but decoding it can tell."""
    cuts = (whole[:length] + jpeg.END for length in range(len(whole) // 2, len(whole)))
    return next(cut for cut in cuts if proof.with_extra_row(jpeg.parse(cut), "0" * 32))
