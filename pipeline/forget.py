"""`forget` as users meet it: the store's own, with a look at which of the crawl's files have gone."""

import os
from collections.abc import Iterable
from datetime import date

from pipeline.inputs import presence
from stores.errors import InputError
from stores.files import StrPath
from stores.references import location
from stores.upkeep import forget as store_forgetting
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
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if "" in given:  # as from an unset shell variable; it would mean the current folder
        raise InputError("--source is empty. Give it a folder, an archive or a URL.")
    if not given and before is None and not missing:
        raise InputError("Say what to forget: give --source, --before or --missing.")
    places = list(map(location, given))
    files = presence.MissingFiles(places)
    start = None if before is None else moment(before, "--before")
    result = store_forgetting.forget(store, Criteria(places, start, files.have_gone if missing else None), dry_run)
    result.in_doubt = sorted(files.in_doubt)
    return result
