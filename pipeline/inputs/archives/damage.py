"""The errors that a damaged archive causes, and the reason that the catalog records for each."""

import errno
import lzma
import struct
import zipfile
import zlib

import pyarrow as pa

from pipeline.items import Refusal, unreadable

CUT_OFF = "truncated: the archive is cut off"
# What a parser may raise for a damaged file. `refusal_for` tells the faults of the disk and the machine from these.
PARSER_ERRORS = (
    Refusal,
    RuntimeError,
    OSError,
    EOFError,
    ValueError,
    LookupError,
    OverflowError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)
_MESSAGES_FOR_A_CUT = ("magic bytes not found", "not a zip file", "Expected to be able to read", "Expected to read")


def refusal_for(error: Exception) -> Refusal:
    """The refusal for one of PARSER_ERRORS: "could not be read", "truncated" or "corrupt"."""
    if isinstance(error, Refusal):
        return error
    # EINVAL is a seek to an offset that a damaged archive gave.
    is_system_error = getattr(error, "errno", None) not in (None, errno.EINVAL)
    if is_system_error or isinstance(error, MemoryError | ConnectionError):
        return unreadable(error)
    message = str(error)
    if isinstance(error, EOFError) or any(words in message for words in _MESSAGES_FOR_A_CUT):
        return Refusal(CUT_OFF)
    one_line = " ".join(message.split())
    return Refusal(f"corrupt: {one_line}")
