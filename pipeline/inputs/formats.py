"""What a file is. Content decides; the name only tells a sidecar from a failed download."""

import re

from pipeline.items import Refusal
from stores.catalog import IGNORED

HEAD_BYTES = 512
MAX_BYTES = 512 << 20
MAX_PIXELS = 260_000_000
MAX_SIDE = 100_000
CAMERA_RAW = "unsupported format: camera RAW"

# The groups are named as Pillow names its formats.
_IMAGE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:avi[fs]|m(?:if|sf)1(?:....){1,8}?avi[fs]))|(?P<HEIF>....ftyp(?:he[iv][cxms]|m(?:if|sf)1))"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<ICO>\0\0\x01\0[^\0]\0...[\0\xff][\0\x01]\0)"
    rb"|(?P<PPM>P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s)",
    re.DOTALL,
)
_ARCHIVE = re.compile(rb"(?P<tar>.{257}ustar)|(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<parquet>PAR1)", re.DOTALL)
_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh)|(?P<lzma>\xfd7zXZ)")
_UNSUPPORTED = re.compile(rb"(?P<JXL>\xff\x0a|\0\0\0\x0cJXL )|(?P<SVG>\s*(?:<\?xml[^>]*>\s*)?<svg)|(?P<PSD>8BPS)")
# Canon, Olympus, Panasonic, Fujifilm, Sigma and Minolta. The others write TIFF files.
_RAW = re.compile(rb"....ftypcrx |II.{4}HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|\0MRM", re.DOTALL)
_VIDEO = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)

# These three are also used by Arrow, so they keep to the syntax that RE2 shares with Python.
ARCHIVE_NAME = r"(?i)\.(tar|tgz|tar\.(gz|bz2|xz)|zip|parquet)$"
SYSTEM_NAME = r"(?i)(^|/)(\.|__MACOSX/|@eaDir/|(thumbs\.db|desktop\.ini|_SUCCESS|README|LICENSE)$)"
SIDECAR_NAME = (
    r"(?i)\.(jsonl?|ndjson|txt|text|caption|cls|[ct]sv|xml|xmp|aae|html?|md|rst|log|ya?ml|toml|ini|cfg|db|sqlite3?"
    r"|np[yz]|pkl|pt|h5|arrow|idx|py|sh|js|css|pdf|docx?|xlsx?|pptx?|od[st]|md5|sha\d*|crc|lock|url|srt|vtt"
    r"|mp[34]|m4[av]|mov|mkv|webm|avi|wav|ogg)(\.(gz|xz|bz2|zst))?$"
)
_ARCHIVE_NAME, _SYSTEM_NAME, _SIDECAR_NAME = map(re.compile, (ARCHIVE_NAME, SYSTEM_NAME, SIDECAR_NAME))


def image_format(head: bytes) -> str | None:
    match = _IMAGE.match(head)
    return match.lastgroup if match else None


def archive_format(head: bytes, path: str) -> str | None:
    """tar, zip or parquet, or the module that decompresses a tar."""
    if match := _ARCHIVE.match(head):
        return None if _SIDECAR_NAME.search(path) else match.lastgroup  # a .docx is a zip
    match = _COMPRESSED.match(head)
    return match.lastgroup if match and _ARCHIVE_NAME.search(path) else None


def why_not_an_image(head: bytes, path: str) -> Refusal:
    if _SYSTEM_NAME.search(path):
        return Refusal("system file", IGNORED)
    if _SIDECAR_NAME.search(path):
        return Refusal("sidecar", IGNORED)
    if not head:
        return Refusal("empty")
    if match := _UNSUPPORTED.match(head):
        return Refusal(f"unsupported format: {match.lastgroup}")
    if _RAW.match(head):
        return Refusal(CAMERA_RAW)
    if archive_format(head, path):
        return Refusal("not an image: an archive inside an archive")
    if _VIDEO.match(head):
        return Refusal("not an image: a video")
    return Refusal("not an image: a web page" if head.lstrip().startswith(b"<") else "not an image")


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"too large: {size:,} bytes, and the limit is {MAX_BYTES:,}")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refusal(f"too large: {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    if max(width, height) > MAX_SIDE:
        raise Refusal(f"too large: {width} x {height} pixels, and the limit is {MAX_SIDE:,} a side")
