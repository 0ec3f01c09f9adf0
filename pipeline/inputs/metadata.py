"""What a crawl says of its pictures: a key, a URL, a caption and the fields that `--metadata` names.

img2dataset and WebDataset keep these in sidecars, which are named as their picture is, or in Parquet columns.
"""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from stores import catalog

STANDARD = ("key", "url", "caption")
JSON_SUFFIXES = ("json", "jsn")
CAPTION_SUFFIXES = ("txt", "text", "caption")
NUMBER_SUFFIXES = ("cls", "cls2", "class", "count", "index", "inx")  # as WebDataset decodes them
UNREADABLE = "sidecar: not UTF-8, or not valid JSON"
MAX_BYTES = 1 << 20  # a larger file describes more than one picture
_SUFFIXES = r"(?i)(\.(jpe?g|png|webp|gif|avif|hei[cf]|bmp|tiff?))?\.[^./]*$"  # a sidecar may be a.json or a.jpg.json
Fields = dict[str, str | None]  # values for the catalog's CRAWL_COLUMNS


def stamp(names: Sequence[str]) -> int:
    """Changes with the fields that are asked for, so that files are read again for a new one."""
    return xxhash.xxh32_intdigest(json.dumps(sorted(names)).encode())


def stems(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """What a picture's path shares with those of its sidecars."""
    return pc.replace_substring_regex(paths, _SUFFIXES, "", max_replacements=1)


def sidecar_pattern(names: Sequence[str]) -> str:
    suffixes = [*JSON_SUFFIXES, *CAPTION_SUFFIXES, *filter(str.isalnum, names)]
    return rf"(?i)\.({'|'.join(suffixes)})$"


def is_wanted(path: str, size: int, names: Sequence[str]) -> bool:
    """Whether a file is a sidecar that may describe a picture."""
    suffix = path.rpartition(".")[2].lower()
    return size <= MAX_BYTES and (suffix in JSON_SUFFIXES or suffix in CAPTION_SUFFIXES or suffix in names)


def of_sidecar(path: str, data: bytes, names: Sequence[str]) -> Fields:
    """Raises ValueError for one that cannot be read."""
    suffix = path.rpartition(".")[2].lower()
    text = data.decode("utf-8-sig").strip()
    values: object = {"caption" if suffix in CAPTION_SUFFIXES else suffix: text}
    if suffix in JSON_SUFFIXES:
        values = json.loads(text)
    elif suffix in NUMBER_SUFFIXES and re.fullmatch("-?[0-9]{1,18}", text):
        values = {suffix: int(text)}
    fields = of_values(values if isinstance(values, dict) else {}, names)
    return fields | {"key": fields["key"] or re.sub(_SUFFIXES, "", posixpath.basename(path), count=1)}


def wanted_columns(columns: Iterable[str], names: Sequence[str]) -> list[str]:
    return [column for column in columns if column.lower() in STANDARD or column.lower() in names]


def of_values(values: Mapping[str, object], names: Sequence[str]) -> Fields:
    """From a JSON object or a table's row. Letter case does not matter."""
    given = {name.lower(): value for name, value in values.items() if _is_given(value)}
    further = {name: given[name] for name in names if name in given}
    fields: Fields = {name: _text(given[name]) if name in given else None for name in STANDARD}
    return fields | {"url": fields["url"] and fields["url"].strip(), "metadata": _text(further) if further else None}


def _is_given(value: object) -> bool:
    return value is not None and value != "" and (not isinstance(value, float) or math.isfinite(value))


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_unusual)
    return text if text.isascii() else text.encode("utf-8", "replace").decode()  # JSON can hold half an emoji


def _unusual(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def attach(rows: pa.Table) -> pa.Table:
    """Move each sidecar's fields to its picture's row. Only a picture that is in the store has more than its names."""
    if rows["is_sidecar"].to_numpy().any():
        rows = _from_sidecars(rows)
    is_picture = pc.and_not(pc.is_valid(rows["content_hash"]), catalog.has_reason(rows, catalog.REMOVED))
    return catalog.with_values(rows, pc.invert(is_picture), caption=None, metadata=None)


def _from_sidecars(rows: pa.Table) -> pa.Table:
    paths = catalog.full_paths(rows)
    rows = rows.append_column("stem", stems(paths))
    sidecars = rows.filter(rows["is_sidecar"])
    is_json = pc.match_substring_regex(sidecars["path"], rf"(?i)\.({'|'.join(JSON_SUFFIXES)})$").to_numpy()
    sidecars = sidecars.take(np.argsort(~is_json, kind="stable"))  # JSON counts first
    wanted = rows["stem"]
    if rows["archive"].null_count < len(rows):  # WebDataset's 1.left.jpg and 1.right.jpg share 1.json
        keeps_stem = pc.or_(pc.is_in(wanted, sidecars["stem"].combine_chunks()), pc.is_null(rows["archive"]))
        wanted = pc.if_else(keeps_stem, wanted, pc.replace_substring_regex(paths, r"\.[^/]*$", ""))

    is_ignored = pc.and_(pc.equal(rows["status"], catalog.IGNORED), pc.is_null(rows["content_hash"]))
    for name in catalog.CRAWL_COLUMNS:
        given = sidecars.select(["stem", name]).drop_null()
        given = _joined_objects(given) if name == "metadata" else given
        values = pc.coalesce(rows[name], given[name].take(pc.index_in(wanted, given["stem"].combine_chunks())))
        rows = catalog.with_column(rows, name, pc.if_else(is_ignored, None, values))
    # A picture whose sidecar could not be read is read again with it.
    unread = rows["stem"].filter(rows["retry"]).combine_chunks()
    return catalog.with_values(rows, pc.is_in(wanted, unread), metadata_stamp=None).drop_columns("stem")


def _joined_objects(given: pa.Table) -> pa.Table:
    """One JSON object for each stem."""
    if pc.count_distinct(given["stem"]).as_py() == len(given):
        return given
    insides = pa.table({"stem": given["stem"], "inside": pc.utf8_slice_codeunits(given["metadata"], 1, -1)})
    lists = insides.group_by("stem", use_threads=False).aggregate([("inside", "list")])
    objects = pc.binary_join_element_wise("{", pc.binary_join(lists["inside_list"], ","), "}", "")
    return pa.table({"stem": lists["stem"], "metadata": objects})
