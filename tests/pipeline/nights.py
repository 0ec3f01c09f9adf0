"""Writes crawls as img2dataset does, in each of its three layouts."""

import io
import json
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tests.pipeline.inputs.containers import plain_tar
from tests.pipeline.pictures import jpeg, write

LAYOUTS = ("files", "webdataset", "parquet")


class Download(NamedTuple):
    """One URL of a crawl. `picture` is the seed of the JPEG that it gave, or None if the download failed."""

    url: str
    caption: str
    picture: int | None


def write_night(folder, layout, downloads, shard_size=3):
    for shard, start in enumerate(range(0, len(downloads), shard_size)):
        write(folder, shard_files(f"{shard:05d}", layout, downloads[start : start + shard_size]))
    return folder


def shard_files(name, layout, downloads):
    """The bytes of each file of one img2dataset shard, by file name."""
    records = []
    members = {}
    for number, download in enumerate(downloads):
        key = f"{name}{number:04d}"
        records.append(metadata_record(key, download))
        if download.picture is not None:
            members[f"{key}.jpg"] = jpeg(download.picture)
            members[f"{key}.json"] = json.dumps(records[-1], indent=4).encode()
            members[f"{key}.txt"] = download.caption.encode()

    if layout == "parquet":
        records = [record | {"jpg": members.get(f"{record['key']}.jpg")} for record in records]
    table = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), table, row_group_size=2)
    files = {f"{name}.parquet": table.getvalue(), f"{name}_stats.json": json.dumps({"count": len(records)}).encode()}
    if layout == "webdataset":
        files[f"{name}.tar"] = plain_tar(members)
    elif layout == "files":
        files |= {f"{name}/{member}": data for member, data in members.items()}
    return files


def metadata_record(key, download):
    failed = download.picture is None
    return {
        "caption": download.caption,
        "url": download.url,
        "similarity": len(download.caption) / 100,
        "key": key,
        "status": "failed_to_download" if failed else "success",
        "width": None if failed else 256,
        "error_message": "HTTP Error 404" if failed else None,
    }
