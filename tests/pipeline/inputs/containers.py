"""Builders of containers, and what `read` makes of one."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib

import inflate64
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.execution.plan import plan
from pipeline.inputs import read
from pipeline.inputs.archives.compressed import zstd
from pipeline.inputs.find import find
from pipeline.items import File
from tests.pipeline.pictures import write

COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}


def listed(folder, name, data):
    return File(str(write(folder, {name: data})), name, len(data), 0, 0)


def outcomes(folder, name, data):
    """By path below the file, which is itself "": a picture's bytes, or the whole reason."""
    found = read.read([listed(folder, name, data)])
    return {item.path[len(name) + 1 :]: item.data or item.reason for item in found}


def tar(files, mode="w", links=(), **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5  # a fraction of a second takes a PAX header
            archive.addfile(info, io.BytesIO(data))
        for name, kind, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def parquet(row_group_size=2, **columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=row_group_size)
    return buffer.getvalue()


def plain_tar(files, blocking_factor=20):
    body = b""
    for name, data in files.items():
        info = tarfile.TarInfo(name)
        info.size = len(data)
        body += info.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512)
    body += bytes(1024)
    return body + bytes(-len(body) % (512 * blocking_factor))


def arrow(new_writer=pa.ipc.new_stream, **columns):
    table = pa.table(columns)
    with new_writer(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def zip_by_method(files, method, compress):
    """`zipfile` writes the compressed bytes as stored members, whose entries in the index are then corrected."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(info := zipfile.ZipInfo(name), compress(data))
            info.compress_type, info.file_size, info.CRC = method, len(data), zlib.crc32(data)
    return buffer.getvalue()


def deflate64_zip(files):
    def compress(data):
        deflater = inflate64.Deflater()
        return deflater.deflate(data) + deflater.flush()

    return zip_by_method(files, 9, compress)


def found_files(*images):
    """The files that `--images` would name."""
    return [file for task in plan(None, find(images, "store"), [], ()).tasks() for file in task.files]
