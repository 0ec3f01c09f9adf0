"""Finds the posts that share a text or a picture. They must stay in the same split."""

import numpy as np
import xxhash

from models.text.words import strip_handles, words
from stores.tables import Table, pictures

# A picture is a placeholder when it comes with more different texts than both of these.
PLACEHOLDER_TEXTS = 10
PLACEHOLDER_SHARE = 0.05  # of all the different texts

POST, TEXT, PICTURE = range(3)  # the columns of `fingerprints`
NO_PICTURE = 0


def fingerprints(table: Table) -> np.ndarray:
    """(rows, 3): 64-bit hashes of each row's post, of its normalised text and of its picture."""
    picture_hashes = _hashes([joined or "" for joined in table.image_hashes])
    picture_hashes[[not joined for joined in table.image_hashes]] = NO_PICTURE
    return np.stack([table.row_numbers(), _text_hashes(table), picture_hashes], axis=1)


def count_reposts(table: Table, trained: np.ndarray) -> int:
    """How many rows were not trained on, but share a text or a picture with one of the `trained` fingerprints."""
    tested = fingerprints(table)
    is_same_post = np.isin(tested[:, POST], trained[:, POST])
    has_same_text = np.isin(tested[:, TEXT], trained[:, TEXT])
    has_same_picture = np.isin(tested[:, PICTURE], trained[:, PICTURE]) & (tested[:, PICTURE] != NO_PICTURE)
    return int(np.count_nonzero(~is_same_post & (has_same_text | has_same_picture)))


def groups(table: Table) -> np.ndarray:
    """A group number for each row. Rows that share an id, a text or a picture are in one group, also through others."""
    # Slow to import, and not needed to predict.
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    # The graph has an edge from each row to the first row with its id, with its text, and with each of its pictures.
    rows = np.arange(len(table))
    texts = _text_hashes(table)
    picture_rows, picture_hashes = _pictures_without_placeholders(table, texts)
    first_with_id = first_occurrences(np.array(table.ids, object))
    first_with_text = first_occurrences(texts)
    first_with_picture = picture_rows[first_occurrences(picture_hashes)]
    edge_starts = np.concatenate([rows, rows, picture_rows])
    edge_ends = np.concatenate([first_with_id, first_with_text, first_with_picture])
    graph = coo_matrix((np.ones(len(edge_starts)), (edge_starts, edge_ends)), shape=(len(rows), len(rows)))
    _, group_of_row = connected_components(graph, directed=False)
    return group_of_row


def first_occurrences(values: np.ndarray) -> np.ndarray:
    """For each value, the index at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _pictures_without_placeholders(table: Table, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the hash of each picture of each row.

    Grouping by a placeholder would put much of the table in one split, and such a picture gives no label away.
    """
    pictures_of_row = [pictures.split(joined) for joined in table.image_hashes]
    rows = np.repeat(np.arange(len(table)), [len(contents) for contents in pictures_of_row])
    hashes = _hashes([content for contents in pictures_of_row for content in contents])
    picture_text_pairs = np.unique(np.stack([hashes, texts[rows]], axis=1), axis=0)
    distinct_hashes, text_counts = np.unique(picture_text_pairs[:, 0], return_counts=True)
    most_texts = max(PLACEHOLDER_TEXTS, PLACEHOLDER_SHARE * len(np.unique(texts)))
    is_placeholder = np.isin(hashes, distinct_hashes[text_counts > most_texts])
    return rows[~is_placeholder], hashes[~is_placeholder]


def _text_hashes(table: Table) -> np.ndarray:
    return _hashes([_normalised(text) for text in table["text"]])


def _normalised(text: str) -> str:
    """The text without what reposting changes: case, spacing, punctuation, links, handles and "RT"."""
    plain = " ".join(words(strip_handles(text)))
    return plain.removeprefix("rt ") or text


def _hashes(texts: list[str]) -> np.ndarray:
    unsigned = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
    return unsigned.view(np.int64)
