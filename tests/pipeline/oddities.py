"""Odd files, each with the picture that it shows or the reason that it has none."""

import struct

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, PngImagePlugin

from tests.pipeline.pictures import encode, scene

PHOTO = scene(1, 161, 123)
RGB = np.asarray(PHOTO)
GRAY = PHOTO.convert("L")
NOISY = np.clip(RGB + np.random.default_rng(0).normal(0, 20, RGB.shape), 0, 255).astype(np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
T = Image.Transpose
AS_STORED = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}


def turned(orientation, kind, endian="<", **options):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "camera", orientation
    stored = PHOTO.transpose(AS_STORED[orientation]) if orientation in AS_STORED else PHOTO
    return encode(stored, kind, exif=exif.tobytes(), **options)


def with_thumbnail(data):
    payload = b"JFXX\0\x10" + encode(PHOTO.resize((24, 18)))
    return data[:20] + b"\xff\xe0" + struct.pack(">H", len(payload) + 2) + payload + data[20:]


def with_samsung_trailer(data):
    block = struct.pack("<HHI", 0, 0x8E1, 4) + b"name" + np.random.default_rng(0).bytes(3000)
    index = b"SEFH" + struct.pack("<IIHHII", 101, 1, 0, 0x8E1, len(block), len(block))
    return data + block + index + struct.pack("<I", len(index)) + b"SEFT"


def plain_jpegs():
    """These must stay on the fast path."""
    plain = encode(PHOTO)
    files = {f"exif {n}": turned(n, "JPEG", "<>"[n % 2]) for n in range(10)}
    files |= {f"chroma {n}": encode(PHOTO, subsampling=n) for n in range(3)}
    files |= {
        "progressive": encode(PHOTO, progressive=True),
        "restart markers": encode(PHOTO, restart_marker_blocks=1),
        "sRGB profile": encode(PHOTO, icc_profile=SRGB),
        "junk profile": encode(PHOTO, icc_profile=b"junk" * 50),
        "junk exif": encode(PHOTO, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        "second picture": encode(PHOTO, "MPO", quality=95, save_all=True, append_images=[scene(2)]),
        "trailer": plain + b"<!-- cached -->\xff\xc0" + bytes(600),
        "thumbnail": with_thumbnail(plain),
        "filler between segments": plain[:20] + bytes(100) + b"\xff" + plain[20:],
        "a phone's trailer": with_samsung_trailer(plain),
        "a panorama, with a trailer and no end marker": with_samsung_trailer(plain[:-2]),
        "padded before its end marker": plain[:-2] + bytes(3000) + plain[-2:],
    }
    flat = Image.new("RGB", (1024, 768), (128, 128, 128))
    special = {"gray": (encode(GRAY), GRAY), "flat, so its data is zeros": (encode(flat, optimize=True), flat)}
    return {name: (data, PHOTO) for name, data in files.items()} | special


def other_pictures():
    pillow_heif.register_heif_opener()
    alpha = np.tile(np.linspace(-100, 355, 161).clip(0, 255).astype(np.uint8), (123, 1))
    rgba = np.dstack([RGB, alpha])

    def shown(image):
        weight = alpha[..., None] / 255
        return Image.fromarray(np.rint(np.asarray(image.convert("RGB")) * weight + 255 * (1 - weight)).astype(np.uint8))

    palette = PHOTO.quantize(255)
    keyed = Image.fromarray(np.where((np.asarray(palette) == 3)[..., None], np.uint8(255), palette.convert("RGB")))
    red_for_blue = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    cmyk = encode(PHOTO.convert("CMYK"))
    ycck = np.dstack([np.asarray(Image.fromarray(255 - RGB).convert("YCbCr")), np.full(alpha.shape, 255, np.uint8)])
    ycck = encode(Image.frombytes("CMYK", PHOTO.size, (255 - ycck).tobytes()))
    flag = ycck.index(b"Adobe") + 11
    history = PngImagePlugin.PngInfo()
    history.add_itxt("history", "edit " * 400_000, zip=True)
    moving = {"save_all": True, "append_images": [scene(2, 161, 123)]}
    tall, dot = scene(3, 40, 20_000), Image.new("RGB", (1, 1), (200, 40, 90))
    files = {kind: encode(PHOTO, kind) for kind in ("PNG", "BMP", "TIFF", "PPM", "JPEG2000")}
    files |= {kind: encode(PHOTO, kind, quality=95) for kind in ("WEBP", "AVIF", "HEIF")}
    files |= {f"turned {kind}": turned(6, kind, quality=95) for kind in ("PNG", "WEBP", "AVIF", "HEIF")}
    files |= {f"frames {kind}": encode(PHOTO, kind, lossless=True, **moving) for kind in ("PNG", "WEBP", "TIFF")}
    files |= {f"profile {kind}": encode(RGB[..., ::-1], kind, icc_profile=red_for_blue) for kind in ("JPEG", "PNG")}
    files |= {
        "ICO": encode(PHOTO, "ICO", sizes=[PHOTO.size]),
        "turned TIFF": turned(6, "TIFF"),
        "RGB-coded": encode(PHOTO, keep_rgb=True, subsampling=0),
        "CMYK": cmyk,
        "YCCK": ycck[:flag] + b"\2" + ycck[flag + 1 :],
        "opaque alpha": encode(PHOTO.convert("RGBA"), "PNG"),
        "junk exif PNG": encode(PHOTO, "PNG", exif=b"Exif\0\0junk"),
        "long history": encode(PHOTO, "PNG", pnginfo=history),
    }
    return {name: (data, PHOTO) for name, data in files.items()} | {
        "alpha PNG": (encode(rgba, "PNG"), shown(PHOTO)),
        "alpha WEBP": (encode(rgba, "WEBP", lossless=True), shown(PHOTO)),
        "gray alpha": (encode(np.dstack([GRAY, alpha]), "PNG"), shown(GRAY)),
        "palette": (encode(palette, "PNG"), palette),
        "keyed PNG": (encode(palette, "PNG", transparency=3), keyed),
        "keyed GIF": (encode(palette, "GIF", transparency=3, optimize=False), keyed),
        "frames GIF": (encode(palette, "GIF", **moving), palette),
        "16-bit PNG": (encode(np.asarray(GRAY, np.uint16) * 257, "PNG"), GRAY),
        "16-bit TIFF": (encode(np.asarray(GRAY, np.uint16) * 257, "TIFF"), GRAY),
        "float TIFF": (encode(np.asarray(GRAY, np.float32) / 255, "TIFF"), GRAY),
        "1-bit": (encode(np.asarray(GRAY) > 127, "PNG"), Image.fromarray(np.asarray(GRAY) > 127)),
        "one pixel JPEG": (encode(dot), dot),
        "one pixel PNG": (encode(dot, "PNG"), dot),
        "three rows": (encode(RGB[:3], "PNG"), Image.fromarray(RGB[:3])),
        "long screenshot": (encode(tall), tall),
    }


def refused_by_the_screen():
    pillow_heif.register_heif_opener()
    plain, png, cmyk = encode(NOISY), encode(NOISY, "PNG"), encode(PHOTO.convert("CMYK"))
    half, frame, adobe = len(plain) // 2, plain.index(b"\xff\xc0") + 5, cmyk.index(b"\xff\xee")
    whole = {kind: encode(NOISY, kind) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF")}
    whole |= {"progressive": encode(NOISY, progressive=True), "thumbnail": with_thumbnail(plain)}
    files = {f"cut {name}": (data[: len(data) * 6 // 10], "truncated") for name, data in whole.items()}
    for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "progressive"):
        files[f"half zeros {name}"] = whole[name][: len(whole[name]) // 2].ljust(len(whole[name]), b"\0"), "truncated"
    return files | {
        "cut in the header": (plain[:100], "truncated"),
        "cut after the thumbnail": (with_thumbnail(plain)[: with_thumbnail(plain).index(b"\xff\xd9") + 2], "truncated"),
        "cut, then an error page": (plain[:half] + b"<html>504</html>", "truncated"),
        "cut, then begun again": (plain[:half] + plain, "corrupt"),
        "CMYK of unknown polarity": (cmyk[:adobe] + cmyk[adobe + 16 :], "unsupported"),
        "arithmetic coding": (plain.replace(b"\xff\xc0", b"\xff\xc9", 1), "unsupported"),
        "huge JPEG": (plain[:frame] + struct.pack(">HH", 20_000, 20_000) + plain[frame + 4 :], "too large"),
        "huge PNG": (encode(Image.new("1", (17_000, 17_000)), "PNG"), "too large"),
        "bad PNG header": (png[:16] + b"junk" + png[20:], "corrupt"),
    }


def refused_by_the_decoder():
    plain, progressive = encode(NOISY), encode(NOISY, progressive=True)
    table, half = plain.index(b"\xff\xc4") + 5, len(plain) // 2
    holed = {"baseline": plain, "progressive": progressive, "restarting": encode(NOISY, restart_marker_rows=2)}
    files = {f"cut {kind}": (encode(NOISY, kind)[:9000], ("truncated", "corrupt")) for kind in ("GIF", "BMP", "TIFF")}
    for name, data in holed.items():
        at = len(data) * 3 // 4
        files[f"a hole of zeros, {name}"] = data[:at] + bytes(600) + data[at + 600 :], ("corrupt", "truncated")
    return files | {
        "half zeros, then an end marker": (plain[:half] + bytes(30 * half) + plain[-2:], "corrupt"),
        "a panorama, cut": (with_samsung_trailer(plain[:half]), "truncated"),
        "cut, then given an end marker": (plain[: len(plain) // 2] + b"\xff\xd9", "truncated"),
        "progressive, cut, then given an end marker": (progressive[: len(progressive) // 3] + b"\xff\xd9", "truncated"),
        "bad Huffman table": (plain[:table] + b"\xff" * 16 + plain[table + 16 :], "corrupt"),
    }
