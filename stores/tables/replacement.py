"""Decides which earlier rows of a table are replaced when new rows are added to it."""

from collections.abc import Iterable

import pyarrow as pa

from stores.tables.possessees import is_at
from stores.tables.table import RowKey, Table


class NewRows:
    """Holds the keys of the rows that are being added, which is all that decides what they replace."""

    def __init__(self, parts: Iterable[Table]) -> None:
        self._keys: set[RowKey] = set()
        # These two are filled for pairs only.
        self._texts_of_post: dict[str, set[str]] = {}
        self._post_possessees: set[tuple[str, str | None]] = set()
        for part in parts:
            keys = part.normalised_keys()
            self._keys.update(keys)
            if part.kind == "pairs":
                for text, (post_id, possessee, _) in zip(part["text"], keys, strict=True):
                    self._texts_of_post.setdefault(post_id, set()).add(text)
                    self._post_possessees.add((post_id, possessee))

    def rows_kept(self, earlier: Table) -> pa.Table:
        """The earlier rows that the new ones do not replace."""
        keys = earlier.normalised_keys()
        is_kept = [key not in self._keys for key in keys]
        if earlier.kind == "pairs":
            for row, (post_id, possessee, start) in enumerate(keys):
                if post_id in self._texts_of_post and self._is_outdated(
                    earlier["text"][row], post_id, possessee, start
                ):
                    is_kept[row] = False
        return earlier.arrow.filter(pa.array(is_kept, pa.bool_()))

    def _is_outdated(self, text: str, post_id: str, possessee: str | None, start: int | None) -> bool:
        """Whether an earlier pair goes although no new pair has its key. Its post is among the new rows."""
        if text not in self._texts_of_post[post_id]:  # the post was edited
            return True
        if possessee is None:  # the row is the plain post
            return True
        is_corrected = (post_id, possessee) in self._post_possessees
        return is_corrected and (start is None or not is_at(text, possessee, start))
