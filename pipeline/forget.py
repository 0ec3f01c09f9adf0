"""The `forget` command. `stores.upkeep.forget` drops the rows, and this adds the check for missing files."""

import os
from collections.abc import Iterable
from datetime import date

from pipeline.inputs import presence
from stores.errors import InputError
from stores.files import StrPath
from stores.references import location
from stores.upkeep import forget as store_forget
from stores.upkeep.dates import moment
from stores.upkeep.forget import Criteria, Forgotten


def forget(
    store: StrPath = "store",
    *,
    source: StrPath | Iterable[StrPath] = (),
    before: str | date | None = None,
    missing: bool = False,
    dry_run: bool = False,
) -> Forgotten:
    """Drop old rows from a store, and free their features. The options are those of `pool5 forget`."""
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if "" in sources:  # as from an unset shell variable; it would mean the current folder
        raise InputError("--source is empty. Give it a folder, an archive or a URL.")
    if not sources and before is None and not missing:
        raise InputError("Say what to forget: give --source, --before or --missing.")
    places = list(map(location, sources))
    missing_files = presence.MissingFiles(places)
    cutoff = None if before is None else moment(before, "--before")
    criteria = Criteria(places, cutoff, missing_files.have_gone if missing else None)
    result = store_forget.forget(store, criteria, dry_run)
    result.in_doubt = sorted(missing_files.in_doubt)
    return result
