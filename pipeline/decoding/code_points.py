"""Colour that is given by code points (ITU-T H.273) in place of a profile, as HEIC, AVIF and PNG files may."""

import numpy as np
from PIL import Image

from pipeline.decoding import boxes, png
from pipeline.items import Refusal

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
SRGB_TRANSFERS = {0, 1, 2, 4, 5, 6, 7, 11, 13, 14, 15}  # these differ little, and viewers show them all alike
SRGB, WHITE = 1, (0.3127, 0.3290)
SRGB_PRIMARIES = {0, SRGB, 2, 4, 5, 6, 7}  # unstated, sRGB's own, and television's, which are close
PRIMARIES = {  # the x and y of red, green and blue
    SRGB: [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],  # BT.2020
    12: [(0.680, 0.320), (0.265, 0.690), (0.150, 0.060)],  # Display P3
}


def wide_primaries(data: bytes, kind: str, has_profile: bool) -> int | None:
    """The primaries to convert from, if any. Raises Refusal for colour that has no one look in sRGB."""
    points = _of_png(data) if kind == "PNG" else boxes.primary_colour(data) if kind in ("HEIF", "AVIF") else None
    if points is None:
        return None
    primaries, transfer = points
    if transfer in HDR_TRANSFERS:
        raise Refusal(f"unsupported format: HDR ({HDR_TRANSFERS[transfer]})")
    if has_profile:
        return None
    if transfer not in SRGB_TRANSFERS or primaries not in SRGB_PRIMARIES | PRIMARIES.keys():
        raise Refusal(f"unsupported format: colour primaries {primaries} with transfer function {transfer}")
    return None if primaries in SRGB_PRIMARIES else primaries


def to_srgb(image: Image.Image, primaries: int) -> Image.Image:
    levels = np.arange(256, dtype=np.float32) / 255
    light = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    matrix = np.linalg.solve(_to_xyz(SRGB), _to_xyz(primaries)).astype(np.float32)
    converted = light[np.asarray(image)] @ matrix.T
    return Image.fromarray(np.searchsorted((light[:-1] + light[1:]) / 2, converted).astype(np.uint8))


def _to_xyz(primaries: int) -> np.ndarray:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in [*PRIMARIES[primaries], WHITE])
    columns = np.transpose(colours)
    return columns * np.linalg.solve(columns, white)


def _of_png(data: bytes) -> tuple[int, int] | None:
    return next(((body[0], body[1]) for name, body in png.chunks(data) if name == b"cICP" and len(body) == 4), None)
