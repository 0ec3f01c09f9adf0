"""Whether files and folders of a crawl are still there. In doubt, they are."""

import functools
import os
import posixpath
from collections.abc import Sequence

from pipeline.inputs import remote
from stores.names import full_path, holds, unescape


def is_empty(place: str) -> bool:
    """Whether nothing is at a full path or URL, or only an empty folder."""
    location = unescape(place)
    if "://" in place:
        return not remote.names_at(location)
    try:
        with os.scandir(location) as entries:
            return next(entries, None) is None
    except FileNotFoundError:
        return not os.path.islink(location)  # a dead link leads to a disk that is not mounted
    except OSError:
        return False


def may_be_there(full_path: str) -> bool:
    """For a file or a member of an archive, with no request to a remote store."""
    if "://" in full_path:
        return True
    try:
        os.lstat(unescape(full_path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # a member's archive is "not a directory"
    return True


class MissingFiles:
    """Tells deleted files from those on a disk that is not mounted, with one listing for each remote folder."""

    def __init__(self, named: Sequence[str]) -> None:
        """A folder in doubt counts as deleted if a place that the user `named` is that folder, or is in it."""
        self.in_doubt: set[str] = set()  # folders
        self._named = named
        self._names_at = functools.lru_cache(maxsize=4)(remote.names_at)
        self._is_empty = functools.cache(is_empty)
        self._is_doubted = functools.lru_cache(maxsize=1024)(self._doubt)

    def have_gone(self, source: str, paths: list[str]) -> list[bool]:
        files = [full_path(source, path) for path in paths]
        return [
            self._is_missing(unescape(file)) and not self._is_doubted(source, os.path.dirname(file)) for file in files
        ]

    def _is_missing(self, location: str) -> bool:
        if "://" in location:
            folder, name = posixpath.split(location)
            return name not in self._names_at(folder)
        try:
            os.lstat(location)
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def _doubt(self, source: str, folder: str) -> bool:
        """For a missing file's folder. A source, or a mount point, has nothing in it while its disk is away."""
        if self._is_empty(source):
            doubted = source
        elif "://" in source:
            return False
        else:
            doubted = folder
            while source != "/" and not os.path.lexists(unescape(doubted)):  # a list's `/` gives no hint of its disks
                doubted = os.path.dirname(doubted)
            if os.path.exists(unescape(doubted)) and not self._is_empty(doubted):
                return False
        if any(holds(doubted, place) for place in self._named):
            return False
        self.in_doubt.add(doubted)
        return True
