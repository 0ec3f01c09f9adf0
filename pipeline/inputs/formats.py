"""Detecting a file's format, and the limits on a picture's size.

The content decides the format. The name only tells a sidecar from a failed download.
"""

import re

from pipeline.inputs import pixels
from pipeline.inputs.archives.registry import ARCHIVE_FORMATS
from pipeline.items import Refusal
from stores import pointers
from stores.catalog import IGNORED

HEAD_BYTES = 512  # enough to detect any format
PEEK_BYTES = 64 << 10  # of a sidecar, searched for pictures
MAX_BYTES = 512 << 20
MAX_PIXELS = 260_000_000
MAX_SIDE = 100_000

SIDECAR = "sidecar"
SYSTEM_FILE = "system file"
CAMERA_RAW = "unsupported format: camera RAW"


def _any_of(signatures: dict[str, bytes]) -> re.Pattern[bytes]:
    """One pattern for all the signatures. The `lastgroup` of a match is the name of the one that matched."""
    groups = [b"(?P<%b>%b)" % (name.encode(), signature) for name, signature in signatures.items()]
    return re.compile(b"|".join(groups), re.DOTALL)


_IMAGE = _any_of(
    {  # by Pillow's name for the format
        "JPEG": rb"\xff\xd8\xff",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "WEBP": rb"RIFF....WEBP",
        "GIF": rb"GIF8[79]a",
        "AVIF": rb"....ftyp(?:avi[fs]|m(?:if|sf)1(?:....){1,8}?avi[fs])",
        "HEIF": rb"....ftyp(?:he[iv][cxms]|m(?:if|sf)1)",
        "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
        "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        "ICO": rb"\0\0\x01\0[^\0]\0...[\0\xff][\0\x01]\0",
        "PPM": rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",
    }
)
_UNSUPPORTED_IMAGE = _any_of(
    {
        "JXL": rb"\xff\x0a|\0\0\0\x0cJXL ",
        "SVG": rb"\s*(?:<\?xml[^>]*>\s*)?<svg",
        "PSD": rb"8BPS",
    }
)
_CAMERA_RAW = _any_of(
    {  # other makers write TIFF files, which `decoding/screen.py` refuses
        "Canon": rb"....ftypcrx |II.{4}HEAPCCDR",
        "Olympus": rb"IIR[OS]|MMOR",
        "Panasonic": rb"IIU\0",
        "Fujifilm": rb"FUJIFILMCCD-RAW",
        "Sigma": rb"FOVb",
        "Minolta": rb"\0MRM",
    }
)
_VIDEO = _any_of({"MP4": rb"....ftyp", "Matroska": rb"\x1a\x45\xdf\xa3", "AVI": rb"RIFF....AVI "})
_COMPRESSION = _any_of(
    {
        "gzip": rb"\x1f\x8b",
        "bzip2": rb"BZh",
        "xz": rb"\xfd7zXZ",
        "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    }
)
_ARCHIVE_SIGNATURES = {
    name: re.compile(entry.signature, re.DOTALL) for name, entry in ARCHIVE_FORMATS.items() if entry.signature
}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_ZEROS = bytes(HEAD_BYTES)
_UNSUPPORTED_CONTAINERS = {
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
# The start of a JPEG or a PNG anywhere in a file, and the start of a JPEG, PNG, WebP or GIF in base64.
_PICTURE_INSIDE = re.compile(rb"\xff\xd8\xff(?:\xe0..JFIF|\xe1..Exif|\xdb\0[\x43\x84]\0)|\x89PNG\r\n\x1a\n", re.DOTALL)
_BASE64_INSIDE = re.compile(rb"(?:/9j\\?/|iVBORw0KGgo|UklGR.{7}RUJQ|R0lGOD)[\w+/\\]{64}")

# These patterns for names are also used by Arrow, so they keep to the syntax that RE2 shares with Python.
PICTURE_SUFFIX = r"\.(jpe?g|png|webp|gif|avif|hei[cf]|bmp|tiff?)"
_ARCHIVE_SUFFIXES = [re.escape(suffix) for entry in ARCHIVE_FORMATS.values() for suffix in entry.suffixes]
ARCHIVE_NAME = rf"(?i)\.({'|'.join(_ARCHIVE_SUFFIXES)})$"
SYSTEM_NAME = r"(?i)(^|/)(\.|__MACOSX/|@eaDir/|(thumbs\.db|desktop\.ini|_SUCCESS|README|LICENSE|lock\.mdb)$)"
SIDECAR_NAME = (
    r"(?i)\.(jsonl?|ndjson|txt|text|caption|cls|[ct]sv|xml|xmp|aae|html?|md|rst|log|ya?ml|toml|ini|cfg|db|sqlite3?"
    r"|np[yz]|pkl|pt|h5|idx|py|sh|js|css|pdf|docx?|xlsx?|pptx?|od[st]|md5|sha\d*|crc|lock|url|srt|vtt"
    r"|cls2|class|count|index|inx|id|jsn|transcript|pyd|pickle|pth|ten|tenbin|tb|mp|msg|msgpack|cbor"  # WebDataset's
    r"|safetensors|ckpt|hdf5|dvc|flac|opus|wm[av]|ogv|mpe?g"
    r"|mp[34]|m4[av]|mov|mkv|webm|avi|wav|ogg)(\.(gz|xz|bz2|zst))?$"
)

_ARCHIVE_NAME = re.compile(ARCHIVE_NAME)
_SYSTEM_NAME = re.compile(SYSTEM_NAME)
_SIDECAR_NAME = re.compile(SIDECAR_NAME)
_TFRECORD_NAME = re.compile(r"(?i)\.tfrec(ords?)?\b[^/]*$|(^|/)[^/.]*-\d{5}-of-\d{5}$")
# The kinds of sidecar that a whole data set may also be kept in.
_DATA_SET_NAME = re.compile(
    r"(?i)\.((?P<text>jsonl|ndjson|[ct]sv)|np[yz]|h5|hdf5|pkl|pickle|pyd|pth?|db|sqlite3?|mp|msgpack|cbor)$"
)
_SUFFIXES_WITHOUT_SIGNATURE = {
    f".{suffix}": name for name, entry in ARCHIVE_FORMATS.items() if not entry.signature for suffix in entry.suffixes
}


def image_format(head: bytes) -> str | None:
    """Pillow's name for the format of a file that starts with `head`, if pool5 decodes that format."""
    match = _IMAGE.match(head)
    return match.lastgroup if match else None


def archive_format(head: bytes, path: str) -> str | None:
    """A key of ARCHIVE_FORMATS, "npz", "hdf5", the compression of a tar (as in "gzip"), or None for any other file."""
    for name, signature in _ARCHIVE_SIGNATURES.items():
        if signature.match(head):
            if name == "zip" and path.lower().endswith(".npz"):
                return "npz"
            is_document = is_sidecar(path) and not _ARCHIVE_NAME.search(path)  # a .docx is a zip
            return None if is_document else name
    if head.startswith(_HDF5_SIGNATURE):
        return "hdf5"
    return _format_of_named_archive(head, path)


def _format_of_named_archive(head: bytes, path: str) -> str | None:
    """The formats whose content alone does not show that the file is an archive."""
    if compression := _COMPRESSION.match(head):
        return compression.lastgroup if _ARCHIVE_NAME.search(path) else None
    if head.startswith(_ARROW_STREAM_SIGNATURE) and _ARCHIVE_NAME.search(path):
        return "arrow"
    if head.startswith(_ZEROS) and path.lower().endswith(".tar"):  # its start was never downloaded
        return "tar"
    for suffix, name in _SUFFIXES_WITHOUT_SIGNATURE.items():
        if path.lower().endswith(suffix):
            return name
    return None


def is_sidecar(path: str) -> bool:
    return bool(_SIDECAR_NAME.search(path))


def has_picture_inside(data: bytes) -> bool:
    return bool(_PICTURE_INSIDE.search(data, 0, PEEK_BYTES))


def unpack_refusal(container: str) -> Refusal:
    return Refusal(f"unsupported format: {container}; unpack it into picture files")


def why_not_an_image(start: bytes, path: str) -> Refusal:
    """The refusal for a file that `image_format` does not know. `start` is its first PEEK_BYTES, or more."""
    if _SYSTEM_NAME.search(path):
        return Refusal(SYSTEM_FILE, IGNORED)
    if _SIDECAR_NAME.search(path):
        return _why_not_a_sidecar(start, path) or Refusal(SIDECAR, IGNORED)

    head = start[:HEAD_BYTES]
    if pointer := pointers.describe(head):
        return Refusal(pointer)
    if not head:
        return Refusal("empty")
    if unsupported := _UNSUPPORTED_IMAGE.match(head):
        return Refusal(f"unsupported format: {unsupported.lastgroup}")
    if _CAMERA_RAW.match(head):
        return Refusal(CAMERA_RAW)
    if archive_format(head, path):
        return Refusal("not an image: an archive inside an archive")
    if container := _unsupported_container(head, path):
        return unpack_refusal(container)
    if _VIDEO.match(head):
        return Refusal("not an image: a video")
    if head.lstrip().startswith(b"<"):
        return Refusal("not an image: a web page")
    return Refusal("not an image")


def _why_not_a_sidecar(start: bytes, path: str) -> Refusal | None:
    """The refusal for a file that is named as a sidecar, but holds pictures or may do so."""
    suffix = _DATA_SET_NAME.search(path)
    if not suffix:
        return None
    if suffix["text"]:
        has_pictures = _BASE64_INSIDE.search(start, 0, PEEK_BYTES)
        return unpack_refusal(f"a {suffix[0]} file with pictures as base64 text") if has_pictures else None
    if start.startswith(_HDF5_SIGNATURE):
        return unpack_refusal("an HDF5 file inside an archive")
    if pixels.npy_may_hold_pictures(start) or has_picture_inside(start):
        return unpack_refusal(f"a {suffix[0]} file with pictures")
    pointer = pointers.describe(start)
    return Refusal(pointer) if pointer else None


def _unsupported_container(head: bytes, path: str) -> str | None:
    if compression := _COMPRESSION.match(head):
        return f"a {compression.lastgroup} file that is not named as a tar"
    for container, signature in _UNSUPPORTED_CONTAINERS.items():
        if re.match(signature, head, re.DOTALL):
            return container
    return "a TFRecord file" if _TFRECORD_NAME.search(path) else None


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"too large: {size:,} bytes, and the limit is {MAX_BYTES:,}")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refusal(f"too large: {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    if max(width, height) > MAX_SIDE:
        raise Refusal(f"too large: {width} x {height} pixels, and the limit is {MAX_SIDE:,} a side")
