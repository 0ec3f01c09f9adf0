"""Errors whose message is meant for the user."""


class Pool5Error(Exception):
    """The job failed for a cause that the message names."""

    exit_status = 1


class InputError(Pool5Error):
    """The user asked for something that cannot be done as asked."""

    exit_status = 2


class AmbiguousReference(InputError):
    """An image reference matches several contents. `index` is its place in the list that was asked for."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class Absent(Pool5Error):
    """A feature set has no row for a content hash. `index` is its place in the list that was asked for."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class Busy(Pool5Error):
    """Another command is writing to the folder. The same command will work later."""

    exit_status = 75  # EX_TEMPFAIL


class DamagedStore(Pool5Error):
    """A file of the store is missing, short or fails its checksum."""


def damaged(what: object, why: object) -> DamagedStore:
    """Make the error for a damaged file, with the usual remedy."""
    return DamagedStore(f"{what} is damaged ({why}). Run `pool5 verify --repair`, then `pool5 extract`.")
