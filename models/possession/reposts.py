"""Posts that share their text or picture, and so must not be on both sides of a split."""

import numpy as np
import xxhash

from models.text.words import strip_handles, words
from stores.tables import Table
from stores.tables.pictures import split

# A picture is a placeholder when it comes with more different texts than both of these.
PLACEHOLDER_TEXTS = 10
PLACEHOLDER_SHARE = 0.05
NO_PICTURE = 0


def marks(table: Table) -> np.ndarray:
    """(rows, 3): 64-bit numbers for each row's post, normalised text and picture."""
    texts = [_number(_normalised(text)) for text in table["text"]]
    pictures = [_number(picture) if picture else NO_PICTURE for picture in table.image_hashes]
    return np.stack([table.row_numbers(), *np.array([texts, pictures], np.uint64).view(np.int64)], 1)


def groups(table: Table) -> np.ndarray:
    """A number for each row, the same for all that a chain of shared ids, texts and pictures joins."""
    # Slow to import, and not needed to predict.
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    texts, rows = marks(table)[:, 1], np.arange(len(table))
    contents = [split(joined) for joined in table.image_hashes]
    owners = np.repeat(rows, [len(own) for own in contents])
    pictures = np.array([_number(content) for own in contents for content in own], np.uint64).view(np.int64)
    # Joining on a placeholder would put much of the table in one part, and it tells no label.
    shown, captions = np.unique(np.unique(np.stack([pictures, texts[owners]], 1), axis=0)[:, 0], return_counts=True)
    placeholders = shown[captions > max(PLACEHOLDER_TEXTS, PLACEHOLDER_SHARE * len(np.unique(texts)))]
    by_picture = np.where(np.isin(pictures, placeholders), owners, owners[first_alike(pictures)])
    links = np.concatenate([first_alike(np.array(table.ids, object)), first_alike(texts), by_picture])
    graph = coo_matrix((np.ones(len(links)), (np.concatenate([rows, rows, owners]), links)), shape=(len(rows),) * 2)
    return connected_components(graph, directed=False)[1]


def count_reposts(table: Table, learned: np.ndarray) -> int:
    """The rows of other posts than the `learned` marks' that have one of their texts or pictures."""
    own = marks(table)
    post, text, picture = (np.isin(own[:, column], learned[:, column]) for column in range(3))
    return int((~post & (text | (picture & (own[:, 2] != NO_PICTURE)))).sum())


def first_alike(values: np.ndarray) -> np.ndarray:
    """For each value, the index at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _normalised(text: str) -> str:
    """Without what reposting changes: case, spacing, punctuation, links, handles and "RT"."""
    return " ".join(words(strip_handles(text))).removeprefix("rt ") or text


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
