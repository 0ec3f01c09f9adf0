"""Ignoring system folders, in which other programs keep thumbnails, old versions and deleted files."""

import re
from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.formats import SYSTEM_FILE

# No plain word is among them: `trash` and `thumbnails` can be a data set's own folders.
_NAMES = [
    r"@eaDir|#recycle|#snapshot",  # Synology
    r"\.?@__thumb|@Recycle|@Recently-Snapshot",  # QNAP
    r"\.wdmc|\.recycle|\.snapshots?|\.zfs",  # other file servers
    r"__MACOSX|\.AppleDouble|\.Trash(es)?|\.TemporaryItems|\.fseventsd|\.(Spotlight|DocumentRevisions)-V100",  # macOS
    r"\$RECYCLE\.BIN|RECYCLER/S-1-[0-9-]+|System Volume Information",  # Windows
    r"\.Trash-[0-9]+|\.local/share/Trash|\.cache/thumbnails|\.(sh_)?thumbnails|\.thumbs|lost\+found",  # Linux
    r"\.trashed-[0-9]+-[^/]+|\.globalTrash",  # Android, which renames a deleted file where it lies
    r"\.ipynb_checkpoints|\.git|\.hg|\.svn",
    r"\.stversions|\.dropbox\.cache|\.dtrash|\.picasaoriginals",  # Syncthing, Dropbox, digiKam, Picasa
]
_ANY_NAME = "|".join(_NAMES)
_PYTHON_PATTERN = re.compile(rf"(?i)(?:^|/)(?:{_ANY_NAME})(?=/|$)")
_ARROW_PATTERN = rf"(?i)(^|/)({_ANY_NAME})(/|$)"  # Arrow's patterns cannot look ahead


def is_inside_one(path: str) -> bool:
    """Whether the path is a system folder, or leads through one."""
    return bool(_PYTHON_PATTERN.search(path))


def wanted_paths(given: str, matches: Iterable[str]) -> list[str]:
    """The matches of one `--images` that are read after all, because it names every system folder in their paths."""
    named = _system_folders_in(given)
    if not named:
        return []
    return [path for path in matches if _system_folders_in(path) <= named]


def _system_folders_in(path: str) -> set[str]:
    return {match[0].lstrip("/") for match in _PYTHON_PATTERN.finditer(path)}


def mark(files: pa.Table, wanted: Collection[str]) -> pa.Table:
    """Give each listed file in a system folder a `problem`, unless a full path in `wanted` leads into that folder."""
    is_ignored = pc.match_substring_regex(files["path"], _ARROW_PATTERN).to_numpy().copy()
    if not is_ignored.any():
        return files
    if wanted:
        rows = is_ignored.nonzero()
        paths = files["file"].filter(is_ignored).to_pylist()
        is_ignored[rows] = [not _is_wanted(path, wanted) for path in paths]
    # The stamp differs from the file's own, so this row replaces one that says "stored", and the reverse.
    for name, value in {"size": 0, "stamp": 0, "problem": SYSTEM_FILE}.items():
        files = files.set_column(files.column_names.index(name), name, pc.if_else(is_ignored, value, files[name]))
    return files


def _is_wanted(path: str, wanted: Collection[str]) -> bool:
    """Whether the path or a folder above it is wanted, with no further system folder between the two."""
    ancestor = path
    while ancestor and ancestor not in wanted:
        ancestor, _, _ = ancestor.rpartition("/")
    return bool(ancestor) and not is_inside_one(path.removeprefix(ancestor))
