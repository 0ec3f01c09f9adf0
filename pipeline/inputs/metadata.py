"""Reading a crawl's metadata for its pictures: a key, a URL, a caption and the fields that `--metadata` names.

img2dataset and WebDataset keep these in sidecars, which are named as their picture is, or in Parquet columns.
Throughout, `extra_fields` are the names that `--metadata` gives.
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

from pipeline.inputs.formats import PICTURE_SUFFIX
from stores import catalog

STANDARD = ("key", "url", "caption")  # the fields that are always kept
JSON_SUFFIXES = ("json", "jsn")
CAPTION_SUFFIXES = ("txt", "text", "caption")
NUMBER_SUFFIXES = ("cls", "cls2", "class", "count", "index", "inx")  # as WebDataset decodes them
UNREADABLE = "sidecar: not UTF-8, or not valid JSON"
MAX_BYTES = 1 << 20  # a larger file describes more than one picture
_AFTER_STEM = rf"(?i)({PICTURE_SUFFIX})?\.[^./]*$"  # a sidecar may be a.json or a.jpg.json
Fields = dict[str, str | None]  # values for the catalog's CRAWL_COLUMNS


def stamp(extra_fields: Sequence[str]) -> int:
    """A number that changes with the fields that are asked for, so that files are read again for a new field."""
    return xxhash.xxh32_intdigest(json.dumps(sorted(extra_fields)).encode())


def stems(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """The paths without their suffixes. A picture and its sidecars have the same stem."""
    return pc.replace_substring_regex(paths, _AFTER_STEM, "", max_replacements=1)


def sidecar_pattern(extra_fields: Sequence[str]) -> str:
    """A regular expression for the names of sidecars that may describe a picture."""
    field_suffixes = [name for name in extra_fields if name.isalnum()]
    return _suffix_pattern([*JSON_SUFFIXES, *CAPTION_SUFFIXES, *field_suffixes])


def _suffix_pattern(suffixes: Iterable[str]) -> str:
    return rf"(?i)\.({'|'.join(suffixes)})$"


def may_describe_a_picture(path: str, size: int, extra_fields: Sequence[str]) -> bool:
    suffix = path.rpartition(".")[2].lower()
    return size <= MAX_BYTES and (suffix in JSON_SUFFIXES or suffix in CAPTION_SUFFIXES or suffix in extra_fields)


def from_sidecar(path: str, data: bytes, extra_fields: Sequence[str]) -> Fields:
    """The fields in a sidecar. Raises ValueError if it is not UTF-8, or not valid JSON."""
    suffix = path.rpartition(".")[2].lower()
    text = data.decode("utf-8-sig").strip()
    if suffix in JSON_SUFFIXES:
        parsed = json.loads(text)
        values = parsed if isinstance(parsed, dict) else {}
    elif suffix in CAPTION_SUFFIXES:
        values = {"caption": text}
    elif suffix in NUMBER_SUFFIXES and re.fullmatch("-?[0-9]{1,18}", text):
        values = {suffix: int(text)}
    else:
        values = {suffix: text}
    fields = from_values(values, extra_fields)
    if not fields["key"]:
        fields["key"] = re.sub(_AFTER_STEM, "", posixpath.basename(path), count=1)
    return fields


def wanted_columns(columns: Iterable[str], extra_fields: Sequence[str]) -> list[str]:
    return [column for column in columns if column.lower() in STANDARD or column.lower() in extra_fields]


def from_values(values: Mapping[str, object], extra_fields: Sequence[str]) -> Fields:
    """The fields in a JSON object or a table's row. The letter case of their names does not matter."""
    present = {name.lower(): value for name, value in values.items() if _is_present(value)}
    fields: Fields = {name: _as_text(present[name]) if name in present else None for name in STANDARD}
    if fields["url"]:
        fields["url"] = fields["url"].strip()
    extra = {name: present[name] for name in extra_fields if name in present}
    fields["metadata"] = _as_text(extra) if extra else None
    return fields


def _is_present(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is not None and value != ""


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_non_json_as_text)
    return text if text.isascii() else text.encode("utf-8", "replace").decode()  # JSON can hold half an emoji


def _non_json_as_text(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def attach(rows: pa.Table) -> pa.Table:
    """Move each sidecar's fields to its picture's row. Rows that are no picture in the store keep only key and URL."""
    if rows["is_sidecar"].to_numpy().any():
        rows = _with_fields_of_sidecars(rows)
    is_picture = pc.and_not(pc.is_valid(rows["content_hash"]), catalog.has_reason(rows, catalog.REMOVED))
    return catalog.with_values(rows, pc.invert(is_picture), caption=None, metadata=None)


def _with_fields_of_sidecars(rows: pa.Table) -> pa.Table:
    paths = catalog.full_paths(rows)
    rows = rows.append_column("stem", stems(paths))
    sidecars = _json_first(rows.filter(rows["is_sidecar"]))
    sidecar_stems = _stems_to_look_up(rows, paths, sidecars)

    is_ignored = pc.and_(pc.equal(rows["status"], catalog.IGNORED), pc.is_null(rows["content_hash"]))
    for name in catalog.CRAWL_COLUMNS:
        offered = sidecars.select(["stem", name]).drop_null()
        if name == "metadata":
            offered = _merged_by_stem(offered)
        first_match = pc.index_in(sidecar_stems, offered["stem"].combine_chunks())
        values = pc.coalesce(rows[name], offered[name].take(first_match))
        rows = catalog.with_column(rows, name, pc.if_else(is_ignored, None, values))

    # A picture whose sidecar could not be read is read again with it.
    unread_stems = rows["stem"].filter(rows["retry"]).combine_chunks()
    rows = catalog.with_values(rows, pc.is_in(sidecar_stems, unread_stems), metadata_stamp=None)
    return rows.drop_columns("stem")


def _json_first(sidecars: pa.Table) -> pa.Table:
    """The first sidecar that has a field gives its value, so a JSON caption wins over a .txt file."""
    is_json = pc.match_substring_regex(sidecars["path"], _suffix_pattern(JSON_SUFFIXES)).to_numpy()
    return sidecars.take(np.argsort(~is_json, kind="stable"))


def _stems_to_look_up(rows: pa.Table, paths: pa.ChunkedArray, sidecars: pa.Table) -> pa.ChunkedArray:
    """The stem of each row's sidecars. In an archive, WebDataset's 1.left.jpg and 1.right.jpg share 1.json."""
    if rows["archive"].null_count == len(rows):
        return rows["stem"]
    has_own_sidecar = pc.is_in(rows["stem"], sidecars["stem"].combine_chunks())
    keeps_its_stem = pc.or_(has_own_sidecar, pc.is_null(rows["archive"]))
    up_to_first_dot = pc.replace_substring_regex(paths, r"\.[^/]*$", "")
    return pc.if_else(keeps_its_stem, rows["stem"], up_to_first_dot)


def _merged_by_stem(objects: pa.Table) -> pa.Table:
    """Merge the JSON objects in the column `metadata` into one for each stem."""
    if pc.count_distinct(objects["stem"]).as_py() == len(objects):
        return objects
    without_braces = pc.utf8_slice_codeunits(objects["metadata"], 1, -1)
    entries = pa.table({"stem": objects["stem"], "entries": without_braces})
    by_stem = entries.group_by("stem", use_threads=False).aggregate([("entries", "list")])
    joined = pc.binary_join(by_stem["entries_list"], ",")
    return pa.table({"stem": by_stem["stem"], "metadata": pc.binary_join_element_wise("{", joined, "}", "")})
