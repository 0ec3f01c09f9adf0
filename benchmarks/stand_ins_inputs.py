"""CPU time of the readers that pool5 has in place of a library's, on the JPEG and PNG files in these folders."""

import gzip
import io
import random
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import click
import simplejpeg
from PIL import Image

from pipeline.decoding import exif, jpeg, png
from pipeline.inputs import formats
from pipeline.inputs.archives.compressed import CHUNK_BYTES, Decompressed
from pipeline.inputs.archives.tar_headers import HeaderReader
from pipeline.items import Refusal

ROUNDS = 5
PHOTOS_AS_PNG = 20


def compare(what, inputs, readers, items_each=1):
    """Print each reader's least CPU time for one item. The readers take turns, so that noise reaches all alike."""
    if not inputs:
        print(f"{what}: no such files")
        return
    seconds = {name: [] for name in readers}
    for _ in range(ROUNDS):
        for name, reader in readers.items():
            started = time.process_time()
            for data in inputs:
                reader(data)
            seconds[name].append(time.process_time() - started)
    count = len(inputs) * items_each
    results = [f"{name} {1e6 * min(times) / count:,.1f} µs" for name, times in seconds.items()]
    print(f"{what} ({count:,}): {', '.join(results)}", flush=True)


def pillow_open(data):
    return Image.open(io.BytesIO(data), formats=[formats.image_format(data)])


def tar_of(files, tar_format):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for number, data in enumerate(files):
            info = tarfile.TarInfo(f"{number:09d}.jpg")
            info.size = len(data)
            info.mtime = time.time()  # WebDataset's fraction of a second, which takes a PAX header
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def read_tar(data):
    stream = io.BufferedReader(io.BytesIO(data))
    for header in HeaderReader(stream):
        stream.read(header.size)


def read_tar_with_tarfile(data):
    stream = io.BufferedReader(io.BytesIO(data))
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for info in archive:
            stream.seek(info.offset_data)  # quicker than `extractfile`
            stream.read(info.size)


def read_to_end(stream):
    while stream.read(CHUNK_BYTES):
        pass


def compare_tars(jpegs):
    for name, tar_format in {"PAX": tarfile.PAX_FORMAT, "GNU": tarfile.GNU_FORMAT}.items():
        readers = {"ours": read_tar, "tarfile": read_tar_with_tarfile}
        compare(f"a member of a {name} tar", [tar_of(jpegs, tar_format)], readers, len(jpegs))
    readers = {
        "ours": lambda data: read_to_end(Decompressed(io.BytesIO(data), "gzip")),
        "gzip": lambda data: read_to_end(gzip.GzipFile(fileobj=io.BytesIO(data))),
    }
    compressed = gzip.compress(tar_of(jpegs, tarfile.GNU_FORMAT), compresslevel=1)
    compare("decompressing a member of a .tar.gz", [compressed], readers, len(jpegs))


def orientation_with_pillow(block):
    tags = Image.Exif()
    tags.load(block)
    return tags.get(exif.ORIENTATION, 1)


def compare_exif(jpegs):
    blocks = [block for data in jpegs if (block := pillow_open(data).info.get("exif"))]
    compare("the orientation in an EXIF block", blocks, {"ours": exif.orientation, "Pillow": orientation_with_pillow})


def parse_jpeg(data):
    with suppress(Refusal):
        jpeg.parse(data)


def check_with_libjpeg(data):
    with suppress(ValueError):
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)


def compare_jpegs(jpegs):
    readers = {"ours": parse_jpeg, "Pillow's header alone": pillow_open, "libjpeg at 1/8 size": check_with_libjpeg}
    compare("checking a JPEG's structure", jpegs, readers)


def as_png(data):
    buffer = io.BytesIO()
    pillow_open(data).convert("RGB").save(buffer, "PNG")
    return buffer.getvalue()


def compare_pngs(pngs, jpegs):
    readers = {"ours": png.check, "Pillow's verify": lambda data: pillow_open(data).verify()}
    compare("checking a PNG's end marker and checksums", pngs, readers)

    readers = {
        "ours": lambda data: Image.fromarray(png.decode(data)),
        "Pillow": lambda data: pillow_open(data).load(),
    }
    compare("decoding an RGB or RGBA PNG as found", [data for data in pngs if png.decode(data) is not None], readers)
    largest_jpegs = sorted(jpegs, key=len)[-PHOTOS_AS_PNG:]
    compare("decoding a photo saved as PNG", [as_png(data) for data in largest_jpegs], readers)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--jpegs", default=2000, show_default=True, help="How many JPEG files to draw.")
@click.option("--pngs", default=100, show_default=True, help="How many PNG files to draw.")
def main(folders, jpegs, pngs):
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    random.Random(0).shuffle(paths)
    files = {"JPEG": [], "PNG": []}
    wanted = {"JPEG": jpegs, "PNG": pngs}
    for path in paths:
        data = path.read_bytes()
        image_format = formats.image_format(data)
        if image_format in files and len(files[image_format]) < wanted[image_format]:
            files[image_format].append(data)
    if not files["JPEG"]:
        raise click.UsageError("These folders hold no JPEG files.")
    print(f"The JPEG files have {sum(map(len, files['JPEG'])) / len(files['JPEG']) / 1000:.0f} kB on average.")
    compare_tars(files["JPEG"])
    compare_exif(files["JPEG"])
    compare_jpegs(files["JPEG"])
    compare_pngs(files["PNG"], files["JPEG"])


if __name__ == "__main__":
    main()
