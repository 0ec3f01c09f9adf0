"""Folders in which other programs keep thumbnails, old versions and deleted files."""

import re
from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

REASON = "system file"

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
_ANY = "|".join(_NAMES)
_IN_PYTHON = re.compile(rf"(?i)(?:^|/)(?:{_ANY})(?=/|$)")
_IN_ARROW = rf"(?i)(^|/)({_ANY})(/|$)"  # it cannot look ahead


def holds(path: str) -> bool:
    """Whether the path leads through one of these folders."""
    return bool(_IN_PYTHON.search(path))


def spelled_out(given: str, paths: Iterable[str]) -> list[str]:
    """Those of the paths that `given` led to which are in such folders, and only in ones that it names."""
    if not (named := _names_in(given)):
        return []
    return [path for path in paths if _names_in(path) <= named]


def _names_in(path: str) -> set[str]:
    return {match[0].lstrip("/") for match in _IN_PYTHON.finditer(path)}


def mark(files: pa.Table, asked_for: Collection[str]) -> pa.Table:
    """A listing, with a problem for each file in such a folder, unless a full path in `asked_for` leads into it."""
    ignored = pc.match_substring_regex(files["path"], _IN_ARROW).to_numpy().copy()
    if not ignored.any():
        return files
    if asked_for:
        paths = files["file"].filter(ignored).to_pylist()
        ignored[ignored.nonzero()] = [not _is_asked_for(path, asked_for) for path in paths]
    # The stamp differs from the file's own, so this row replaces one that says "stored", and the reverse.
    for name, value in {"size": 0, "stamp": 0, "problem": REASON}.items():
        files = files.set_column(files.column_names.index(name), name, pc.if_else(ignored, value, files[name]))
    return files


def _is_asked_for(path: str, asked_for: Collection[str]) -> bool:
    start = path
    while start and start not in asked_for:
        start = start.rpartition("/")[0]
    return bool(start) and not holds(path[len(start) :])
