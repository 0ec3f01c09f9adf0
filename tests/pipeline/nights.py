"""Crawls as img2dataset writes them, in each of its three layouts."""

import json
from typing import NamedTuple

from tests.pipeline.inputs.containers import plain_tar
from tests.pipeline.inputs.test_inputs import parquet
from tests.pipeline.pictures import jpeg, write

LAYOUTS = ("files", "webdataset", "parquet")


class Download(NamedTuple):
    url: str
    caption: str
    picture: int | None  # None failed


def write_night(folder, layout, downloads, shard_size=3):
    for shard, start in enumerate(range(0, len(downloads), shard_size)):
        name = f"{shard:05d}"
        records, members, pictures = [], {}, []
        for number, (url, caption, picture) in enumerate(downloads[start : start + shard_size]):
            key, failed = f"{name}{number:04d}", picture is None
            record = {"caption": caption, "url": url, "similarity": len(caption) / 100, "key": key}
            record |= {"status": "failed_to_download" if failed else "success", "width": None if failed else 256}
            records.append(record | {"error_message": "HTTP Error 404" if failed else None})
            pictures.append(None if failed else jpeg(picture))
            if not failed:
                members |= {f"{key}.jpg": jpeg(picture), f"{key}.json": json.dumps(records[-1], indent=4).encode()}
                members[f"{key}.txt"] = caption.encode()
        columns = {field: [record[field] for record in records] for field in records[0]}
        files = {f"{name}.parquet": parquet(**columns, **({"jpg": pictures} if layout == "parquet" else {}))}
        files[f"{name}_stats.json"] = json.dumps({"count": len(records)}).encode()
        if layout == "webdataset":
            files[f"{name}.tar"] = plain_tar(members)
        elif layout == "files":
            files |= {f"{name}/{member}": data for member, data in members.items()}
        write(folder, files)
    return folder
