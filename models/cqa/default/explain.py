"""For the report's examples: how much each word and each region of a picture adds to the probes' scores.

Shapes: Q questions, L labels. `likely` (Q, L) marks the labels to explain.
"""

import numpy as np

from models.cqa.default.features import BLOCKS, UNKNOWN_COLUMN, FeatureReader, Features
from models.cqa.default.probes import Probes
from models.cqa.text import question_texts, split
from stores.tables import Table


def word_weights(
    table: Table, features: Features, likely: np.ndarray, probes: Probes, reader: FeatureReader
) -> np.ndarray:
    """(Q, the longest question's words), never negative."""
    texts = [split(text) for text in question_texts(table).wholes]
    slopes = probes.tfidf[0, :-1]  # of the lowest penalty, without the intercept
    weights = np.zeros((len(table), max(map(len, texts))))
    for row, words in enumerate(texts):
        column_gains = features.tfidf[row].toarray()[0] * slopes[:, likely[row]].sum(1)
        columns = np.stack([reader.tfidf_columns(block, words) for block in BLOCKS])
        is_known = columns != UNKNOWN_COLUMN
        gains = np.zeros(columns.shape)
        gains[is_known] = column_gains[columns[is_known]]
        weights[row, : len(words)] = gains.sum(0).clip(0)
    return weights


def region_weights(table: Table, likely: np.ndarray, probes: Probes, reader: FeatureReader) -> np.ndarray | None:
    """(Q, regions), never negative, from the last feature set that is a map. None if all are pooled."""
    weights = None
    for name, columns in reader.picture_columns.items():
        regions = reader.resources.pictures.regions(name, table)
        if regions is not None:
            channel_gains = likely @ probes.picture_embedding[0, columns].T
            weights = np.einsum("qrc,qc->qr", regions, channel_gains).clip(0)
    return weights
