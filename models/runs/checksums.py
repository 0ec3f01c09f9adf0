"""A checksum for each file that a run is loaded from. Runs of format 1 have none."""

import hashlib
import json
from pathlib import Path
from typing import Any

from stores.errors import InputError

CHECKSUMS = "checksums.json"
ALGORITHM = "sha256"


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, ALGORITHM).hexdigest()


def of_bytes(data: bytes) -> str:
    return hashlib.new(ALGORITHM, data).hexdigest()


def verify(path: Path) -> None:
    listing = path.with_name(CHECKSUMS)
    try:
        expected = json.loads(listing.read_bytes())[path.name]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(listing, error) from None
    try:
        found = of_file(path)
    except OSError as error:
        raise damaged(path, error) from None
    if found != expected:
        raise damaged(path, f"its checksum is not the one in {CHECKSUMS}")


def damaged(path: Path, why: Any) -> InputError:
    return InputError(f"{path} is damaged or was changed ({why}). Restore it from a copy, or train a new run.")
