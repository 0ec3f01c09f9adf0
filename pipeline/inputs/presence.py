"""Whether files and folders of a crawl are still there. In doubt, they are."""

import functools
import os
import posixpath

from pipeline.inputs import remote
from stores.names import full_path, unescape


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


class Files:
    """Answers for many files, with one listing for each remote folder."""

    def __init__(self) -> None:
        self._names_at = functools.lru_cache(maxsize=4)(remote.names_at)

    def have_gone(self, source: str, paths: list[str]) -> list[bool]:
        return [self._has_gone(unescape(full_path(source, path))) for path in paths]

    def _has_gone(self, location: str) -> bool:
        if "://" in location:
            folder, name = posixpath.split(location)
            return name not in self._names_at(folder)
        try:
            os.lstat(location)
        except (FileNotFoundError, NotADirectoryError):
            return not self._is_behind_dead_link(os.path.dirname(location))
        except OSError:
            pass
        return False

    @staticmethod
    def _is_behind_dead_link(folder: str) -> bool:
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        return not os.path.exists(folder)
