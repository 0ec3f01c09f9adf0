"""Deciding whether a JPEG is plain, which means that DALI decodes it as Pillow would."""

from pipeline.decoding import colour, markers
from pipeline.decoding.jpeg import ADOBE_YCBCR, GRAY, Jpeg

SAMPLINGS = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}  # gray, 4:4:4, 4:2:2 and 4:2:0
YCBCR_COMPONENT_IDS = (b"\1\2\3", b"\0\1\2")
SIDES = range(16, 16_385)  # up to the hardware decoder's largest side
MAX_PIXELS = 64_000_000  # larger pictures stay out of GPU memory
MAX_BYTES = 48 << 20


def is_plain(jpeg: Jpeg) -> bool:
    is_gray = len(jpeg.component_ids) == GRAY
    is_ycbcr = jpeg.component_ids in YCBCR_COMPONENT_IDS and jpeg.adobe_transform in (b"", ADOBE_YCBCR)
    has_usual_scans = _ends_with_detail(jpeg) if jpeg.progressive else len(jpeg.scans) == 1
    return (
        jpeg.frame_marker in markers.COMMON_FRAMES
        and jpeg.bits == 8
        and bool(jpeg.huffman_tables)
        and has_usual_scans
        and jpeg.sampling in SAMPLINGS
        and (is_gray or is_ycbcr)
        and jpeg.width in SIDES
        and jpeg.height in SIDES
        and jpeg.width * jpeg.height <= MAX_PIXELS
        and len(jpeg.data) <= MAX_BYTES
        and not _needs_colour_conversion(jpeg, "L" if is_gray else "RGB")
    )


def _ends_with_detail(jpeg: Jpeg) -> bool:
    """Whether a progressive file's last scan adds only fine detail. On a GPU nothing can tell that it was cut."""
    scan = jpeg.scans[-1]
    is_brightness = scan.component_ids[0] == jpeg.component_ids[0]
    first_detail_coefficient = 2 if is_brightness else 1
    return scan.is_refinement or scan.first_coefficient >= first_detail_coefficient


def _needs_colour_conversion(jpeg: Jpeg, mode: str) -> bool:
    return bool(jpeg.profile_parts and colour.transform_to_srgb(jpeg.profile, mode))
