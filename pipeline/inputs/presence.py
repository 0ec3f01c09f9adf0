"""Checking whether a crawl's files and folders still exist. One that may be on an unmounted disk counts as existing."""

import functools
import os
import posixpath
from collections.abc import Sequence

from pipeline.inputs.remote import objects
from stores.names import full_path, holds, unescape


def is_empty(place: str) -> bool:
    """Whether nothing is at a full path or URL, or only an empty folder."""
    location = unescape(place)
    if "://" in place:
        return not objects.exists(location)
    try:
        with os.scandir(location) as entries:
            return next(entries, None) is None
    except FileNotFoundError:
        return not os.path.islink(location)  # a dead link leads to a disk that is not mounted
    except OSError:
        return False


def may_be_there(place: str) -> bool:
    """Whether a file or a member of an archive may still exist. It makes no request to an object store."""
    if "://" in place:
        return True
    try:
        os.lstat(unescape(place))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # a member's archive is "not a directory"
    return True


class MissingFiles:
    """Tells deleted files from those on a disk that is not mounted, and collects the folders that are in doubt."""

    def __init__(self, named_by_user: Sequence[str]) -> None:
        """A folder in doubt counts as deleted if the user named that folder, or a place in it."""
        self.in_doubt: set[str] = set()  # folders that may be on a disk that is not mounted
        self._named_by_user = named_by_user
        # With these caches, a folder costs one look at the disk or one listing, however many files it held.
        self._remote_names = functools.lru_cache(maxsize=4)(objects.names_in_folder)
        self._is_empty = functools.cache(is_empty)
        self._folder_in_doubt = functools.lru_cache(maxsize=1024)(self._find_folder_in_doubt)

    def have_gone(self, source: str, paths: list[str]) -> list[bool]:
        """Whether each file has been deleted."""
        return [self._is_deleted(source, full_path(source, path)) for path in paths]

    def _is_deleted(self, source: str, file: str) -> bool:
        if not self._is_missing(unescape(file)):
            return False
        folder = self._folder_in_doubt(source, os.path.dirname(file))
        if folder is not None:
            self.in_doubt.add(folder)
        return folder is None

    def _is_missing(self, location: str) -> bool:
        if "://" in location:
            folder, name = posixpath.split(location)
            return name not in self._remote_names(folder)
        try:
            os.lstat(location)
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def _find_folder_in_doubt(self, source: str, folder: str) -> str | None:
        unmounted = self._possible_mount_point(source, folder)
        if unmounted is None or any(holds(unmounted, place) for place in self._named_by_user):
            return None
        return unmounted

    def _possible_mount_point(self, source: str, folder: str) -> str | None:
        """For a missing file's folder. A source, or a mount point, has nothing in it while its disk is away."""
        if self._is_empty(source):
            return source
        if "://" in source:
            return None
        if source != "/":  # that source, which a list of paths gives, says nothing of where its disks begin
            while not os.path.lexists(unescape(folder)):
                folder = os.path.dirname(folder)
        has_other_files = os.path.exists(unescape(folder)) and not self._is_empty(folder)
        return None if has_other_files else folder
