"""Converting colour to sRGB where a HEIC, AVIF or PNG file gives code points (ITU-T H.273) in place of a profile."""

import numpy as np
from PIL import Image

from pipeline.decoding import boxes, png
from pipeline.items import Refusal

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
SRGB_TRANSFERS = {0, 1, 2, 4, 5, 6, 7, 11, 13, 14, 15}  # these differ little, and viewers show them all alike

SRGB = 1
BT_2020 = 9
DISPLAY_P3 = 12
SRGB_PRIMARIES = {0, SRGB, 2, 4, 5, 6, 7}  # unstated, sRGB's own, and television's, which are close
CHROMATICITIES = {  # the x and y of red, green and blue
    SRGB: [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    BT_2020: [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],
    DISPLAY_P3: [(0.680, 0.320), (0.265, 0.690), (0.150, 0.060)],
}
D65_WHITE = (0.3127, 0.3290)


def wide_primaries(data: bytes, image_format: str, has_profile: bool) -> int | None:
    """The primaries to convert from, if any. Raises Refusal for colour that has no standard conversion to sRGB."""
    code_points = None
    if image_format == "PNG":
        code_points = png.colour_code_points(data)
    elif image_format in ("HEIF", "AVIF"):
        code_points = boxes.primary_colour(data)
    if code_points is None:
        return None

    primaries, transfer = code_points
    if transfer in HDR_TRANSFERS:
        raise Refusal(f"unsupported format: HDR ({HDR_TRANSFERS[transfer]})")
    if has_profile:
        return None
    has_known_primaries = primaries in SRGB_PRIMARIES or primaries in CHROMATICITIES
    if transfer not in SRGB_TRANSFERS or not has_known_primaries:
        raise Refusal(f"unsupported format: colour primaries {primaries} with transfer function {transfer}")
    return None if primaries in SRGB_PRIMARIES else primaries


def to_srgb(image: Image.Image, primaries: int) -> Image.Image:
    levels = np.arange(256, dtype=np.float32) / 255
    linear_by_level = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)  # sRGB's curve
    matrix = np.linalg.solve(_matrix_to_xyz(SRGB), _matrix_to_xyz(primaries)).astype(np.float32)
    linear = linear_by_level[np.asarray(image)] @ matrix.T
    midpoints = (linear_by_level[:-1] + linear_by_level[1:]) / 2
    nearest_levels = np.searchsorted(midpoints, linear)
    return Image.fromarray(nearest_levels.astype(np.uint8))


def _matrix_to_xyz(primaries: int) -> np.ndarray:
    """From linear RGB. Each primary is scaled so that the three add up to white."""
    colours = np.transpose([_xyz(x, y) for x, y in CHROMATICITIES[primaries]])
    return colours * np.linalg.solve(colours, _xyz(*D65_WHITE))


def _xyz(x: float, y: float) -> np.ndarray:
    return np.array([x, y, 1 - x - y]) / y
