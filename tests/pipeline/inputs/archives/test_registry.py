"""A new archive format takes one module and one entry in the table."""

import shutil
import subprocess
import sys
from pathlib import Path

import pipeline
import stores
from tests.pipeline.pictures import jpeg, write

READER = """
import io
from pipeline.inputs.archives.member import read_member

def members(file, stream):
    for number, line in enumerate(stream.read().removeprefix(b"HEX1").split()):
        data = bytes.fromhex(line.decode())
        yield read_member(file, str(number), len(data), io.BytesIO(data).read)
"""
ENTRIES = """
ARCHIVE_FORMATS["hex-1"] = ArchiveFormat("hex_lines", signature=rb"HEX(1|2)", suffixes=["hex", "db"])
ARCHIVE_FORMATS["bare hex"] = ArchiveFormat("hex_lines", signature=None, suffixes=["bare"])
"""
READ_THE_CRAWL = """
from pipeline.inputs.find import find
from pipeline.inputs.read import read
from pipeline.items import File

(listed,) = find(["crawl"], "store")
files = [File(row["source"], row["path"], row["size"], row["mtime"], row["stamp"]) for row in listed.to_pylist()]
for item in read(files):
    print(item.path, len(item.data) or item.reason.partition(":")[0])
"""


def test_a_format_is_added_with_one_module_and_one_entry(tmp_path):
    shutil.copytree(Path(pipeline.__file__).parent, tmp_path / "pipeline")
    (tmp_path / "stores").symlink_to(Path(stores.__file__).parent)
    archives = tmp_path / "pipeline/inputs/archives"
    (archives / "hex_lines.py").write_text(READER)
    with open(archives / "registry.py", "a") as registry:
        registry.write(ENTRIES)
    line = jpeg(0).hex().encode() + b"\n"
    signed = b"HEX1" + line
    write(tmp_path / "crawl", {"a": signed, "b.db": signed, "c.txt": signed, "d.bare": line, "e.hex": signed + b"?"})

    output = subprocess.check_output([sys.executable, "-c", READ_THE_CRAWL], cwd=tmp_path, text=True)
    size = len(jpeg(0))
    assert output.splitlines() == [
        f"a/0 {size}",
        f"b.db/0 {size}",
        "c.txt sidecar",
        f"d.bare/0 {size}",
        f"e.hex/0 {size}",
        "e.hex corrupt",
    ]
