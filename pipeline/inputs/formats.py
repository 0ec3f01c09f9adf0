"""What a file is. Content decides; the name only tells a sidecar from a failed download."""

import re

from pipeline.inputs import pixels
from pipeline.items import Refusal
from stores import pointers
from stores.catalog import IGNORED

PEEK_BYTES = 64 << 10  # of a sidecar, searched for pictures
HEAD_BYTES = 512
MAX_BYTES = 512 << 20
MAX_PIXELS = 260_000_000
MAX_SIDE = 100_000
CAMERA_RAW = "unsupported format: camera RAW"

_ARCHIVE = re.compile(
    rb"(?P<tar>.{257}ustar)|(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<parquet>PAR1)|(?P<arrow>ARROW1\0\0)", re.DOTALL
)
_COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"
)
_HDF5 = b"\x89HDF\r\n\x1a\n"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ZEROS = bytes(HEAD_BYTES)
# Containers that are not read, by their start.
_CLOSED = {
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "a cpio archive": rb"07070[127]",
    "a SquashFS image": rb"hsqs",
    "an LZ4 file": rb"\x04\x22\x4d\x18",
    "an LMDB database": rb".{16}\xde\xc0\xef\xbe",
    "a RecordIO file": rb"\x0a\x23\xd7\xce",
    "a WARC file": rb"WARC/\d",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC",
    "a Feather 1 file": rb"FEA1",
}
_PICTURE_INSIDE = re.compile(rb"\xff\xd8\xff(?:\xe0..JFIF|\xe1..Exif|\xdb\0[\x43\x84]\0)|\x89PNG\r\n\x1a\n", re.DOTALL)
_BASE64_INSIDE = re.compile(rb"(?:/9j\\?/|iVBORw0KGgo|UklGR.{7}RUJQ|R0lGOD)[\w+/\\]{64}")

# The groups are named as Pillow names its formats.
_IMAGE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:avi[fs]|m(?:if|sf)1(?:....){1,8}?avi[fs]))|(?P<HEIF>....ftyp(?:he[iv][cxms]|m(?:if|sf)1))"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<ICO>\0\0\x01\0[^\0]\0...[\0\xff][\0\x01]\0)"
    rb"|(?P<PPM>P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s)",
    re.DOTALL,
)
_UNSUPPORTED = re.compile(rb"(?P<JXL>\xff\x0a|\0\0\0\x0cJXL )|(?P<SVG>\s*(?:<\?xml[^>]*>\s*)?<svg)|(?P<PSD>8BPS)")
# Canon, Olympus, Panasonic, Fujifilm, Sigma and Minolta. The others write TIFF files.
_RAW = re.compile(rb"....ftypcrx |II.{4}HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|\0MRM", re.DOTALL)
_VIDEO = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)

# These three are also used by Arrow, so they keep to the syntax that RE2 shares with Python.
ARCHIVE_NAME = r"(?i)\.(tar|t(gz|bz2?|xz|zst)|tar\.(gz|bz2|xz|zstd?)|zip|parquet|arrows?|feather|ipc)$"
SYSTEM_NAME = r"(?i)(^|/)(\.|__MACOSX/|@eaDir/|(thumbs\.db|desktop\.ini|_SUCCESS|README|LICENSE|lock\.mdb)$)"
SIDECAR_NAME = (
    r"(?i)\.(jsonl?|ndjson|txt|text|caption|cls|[ct]sv|xml|xmp|aae|html?|md|rst|log|ya?ml|toml|ini|cfg|db|sqlite3?"
    r"|np[yz]|pkl|pt|h5|idx|py|sh|js|css|pdf|docx?|xlsx?|pptx?|od[st]|md5|sha\d*|crc|lock|url|srt|vtt"
    r"|cls2|class|count|index|inx|id|jsn|transcript|pyd|pickle|pth|ten|tenbin|tb|mp|msg|msgpack|cbor"  # WebDataset's
    r"|safetensors|ckpt|hdf5|dvc|flac|opus|wm[av]|ogv|mpe?g"
    r"|mp[34]|m4[av]|mov|mkv|webm|avi|wav|ogg)(\.(gz|xz|bz2|zst))?$"
)
_ARCHIVE_NAME, _SYSTEM_NAME, _SIDECAR_NAME = map(re.compile, (ARCHIVE_NAME, SYSTEM_NAME, SIDECAR_NAME))
_TFRECORD_NAME = re.compile(r"(?i)\.tfrec(ords?)?\b[^/]*$|(^|/)[^/.]*-\d{5}-of-\d{5}$")
# The sidecars that a whole data set may also be kept in.
_HOLDER_NAME = re.compile(
    r"(?i)\.((?P<text>jsonl|ndjson|[ct]sv)|np[yz]|h5|hdf5|pkl|pickle|pyd|pth?|db|sqlite3?|mp|msgpack|cbor)$"
)


def image_format(head: bytes) -> str | None:
    match = _IMAGE.match(head)
    return match.lastgroup if match else None


def archive_format(head: bytes, path: str) -> str | None:
    """tar, zip, parquet, arrow, npz or hdf5, or the compression of a tar."""
    if match := _ARCHIVE.match(head):
        if match.lastgroup == "zip" and path.lower().endswith(".npz"):
            return "npz"
        return None if _SIDECAR_NAME.search(path) else match.lastgroup  # a .docx is a zip
    if match := _COMPRESSED.match(head):
        return match.lastgroup if _ARCHIVE_NAME.search(path) else None
    if head.startswith(_HDF5):
        return "hdf5"
    if head.startswith(_ARROW_STREAM) and _ARCHIVE_NAME.search(path):
        return "arrow"
    return "tar" if head.startswith(_ZEROS) and path.lower().endswith(".tar") else None


def is_sidecar(path: str) -> bool:
    return bool(_SIDECAR_NAME.search(path))


def has_picture_inside(data: bytes) -> bool:
    return bool(_PICTURE_INSIDE.search(data, 0, PEEK_BYTES))


def must_be_unpacked(what: str) -> Refusal:
    return Refusal(f"unsupported format: {what}; unpack it into picture files")


def _why_no_sidecar(head: bytes, path: str) -> Refusal | None:
    """For a file that is named as a sidecar, and holds pictures or may do so."""
    if not (name := _HOLDER_NAME.search(path)):
        return None
    if name["text"]:
        has_pictures = bool(_BASE64_INSIDE.search(head, 0, PEEK_BYTES))
        return must_be_unpacked(f"a {name[0]} file with pictures as base64 text") if has_pictures else None
    if head.startswith(_HDF5):
        return must_be_unpacked("an HDF5 file inside an archive")
    if pixels.in_npy(head) or has_picture_inside(head):
        return must_be_unpacked(f"a {name[0]} file with pictures")
    pointer = pointers.describe(head)
    return Refusal(pointer) if pointer else None


def _closed_container(head: bytes, path: str) -> str | None:
    if match := _COMPRESSED.match(head):
        return f"a {match.lastgroup} file that is not named as a tar"
    for what, start in _CLOSED.items():
        if re.match(start, head, re.DOTALL):
            return what
    return "a TFRecord file" if _TFRECORD_NAME.search(path) else None


def why_not_an_image(head: bytes, path: str) -> Refusal:
    """`head` is the file's first PEEK_BYTES, or more."""
    if _SYSTEM_NAME.search(path):
        return Refusal("system file", IGNORED)
    if _SIDECAR_NAME.search(path):
        return _why_no_sidecar(head, path) or Refusal("sidecar", IGNORED)
    head = head[:HEAD_BYTES]
    if pointer := pointers.describe(head):
        return Refusal(pointer)
    if not head:
        return Refusal("empty")
    if match := _UNSUPPORTED.match(head):
        return Refusal(f"unsupported format: {match.lastgroup}")
    if _RAW.match(head):
        return Refusal(CAMERA_RAW)
    if archive_format(head, path):
        return Refusal("not an image: an archive inside an archive")
    if what := _closed_container(head, path):
        return must_be_unpacked(what)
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
