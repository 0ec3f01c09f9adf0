"""Converting colour to sRGB from an embedded ICC profile."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_TOLERANCE = 2  # of 255: the many profiles that call themselves sRGB round differently


@functools.lru_cache(maxsize=64)
def transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile changes nothing, or is unusable (browsers then ignore it too). `mode` is L, RGB or CMYK."""
    try:
        transform = ImageCms.buildTransform(ImageCms.ImageCmsProfile(io.BytesIO(profile)), _SRGB, mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    return transform if mode == "CMYK" or _changes_colours(transform, mode) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colour_cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1)
    sample = Image.fromarray(colour_cube.reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return np.abs(change).max() > _TOLERANCE
