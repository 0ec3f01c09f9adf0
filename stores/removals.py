"""removed.txt: the content hashes that were erased on request, which no later run may bring back."""

from collections.abc import Iterable
from pathlib import Path

from stores.errors import DamagedStore
from stores.files import atomic_path
from stores.references import HASH

FILE = "removed.txt"


def read(root: Path) -> set[str]:
    path = root / FILE
    hashes = set(path.read_text("latin-1").split()) if path.exists() else set()
    if not all(map(HASH.fullmatch, hashes)):
        raise DamagedStore(f"{path} has a line that is not a content hash. Correct or delete that line.")
    return hashes


def add(root: Path, hashes: Iterable[str]) -> None:
    with atomic_path(root / FILE) as temporary:
        temporary.write_text("".join(f"{value}\n" for value in sorted(read(root) | set(hashes))))
