"""Evidence that needs no examples: how well a question's text and picture match each category's own name.

Shapes: Q questions to score, L labels.
"""

import numpy as np
from scipy import sparse

from models.cqa.default.constants import NAME_MATCHES, PROMPTS
from models.cqa.default.features import STEMS, TITLE_STEMS, UNKNOWN_COLUMN, FeatureReader, Features
from models.cqa.default.siglip_texts import embed_with_siglip
from models.cqa.labels import CATEGORIES, SEPARATOR, Labels
from models.cqa.text import clean, split


class NameMatcher:
    """Compares questions with the names of a task's labels. A user's name says nothing, so experts get zeros."""

    def __init__(self, labels: Labels, reader: FeatureReader, prompts: np.ndarray | None) -> None:
        self.labels = labels
        self.constants = reader.constants
        self.prompts = prompts  # from `picture_prompts`; None in runs of format 1
        if labels.task == CATEGORIES:
            names = [clean(_last_part(path).replace("-", " ").replace("_", " ")) for path in labels.names]
            self.embeddings = reader.embed(names)
            self.stem_shares = [_stem_shares(names, block, reader) for block in (STEMS, TITLE_STEMS)]

    def text_matches(self, questions: Features) -> list[np.ndarray]:
        """Four (Q, L) arrays: the share of the name's stems in the question and in its title, then the two cosines."""
        if self.labels.task != CATEGORIES:
            return [np.zeros((len(questions), len(self.labels)))] * NAME_MATCHES
        has_term = questions.tfidf.sign()
        stems_found = [(has_term @ shares).toarray() for shares in self.stem_shares]
        wholes, titles = np.hsplit(questions.text_embedding, 2)
        whole_cosines = wholes @ self.embeddings.T / self.constants.whole_weight
        title_cosines = titles @ self.embeddings.T / self.constants.title_weight
        return [*stems_found, whole_cosines, title_cosines]

    def picture_matches(self, pictures: np.ndarray) -> list[np.ndarray]:
        """A (Q, L) array for each prompt."""
        if self.prompts is None:
            return []
        return [pictures @ prompt for prompt in self.prompts]


def picture_prompts(labels: Labels, reader: FeatureReader) -> np.ndarray:
    """(PROMPTS, picture features, L): SigLIP's embeddings of each category's path, and of "a photo of" its last part.

    The rows of other feature sets are zero, and so is everything for experts or in a run without an encoder.
    """
    prompts = np.zeros((PROMPTS, sum(reader.picture_sets.values()), len(labels)), dtype=np.float32)
    columns = reader.siglip_columns
    if columns is not None and labels.task == CATEGORIES:
        paths = [clean(path.replace(SEPARATOR, ", ")) for path in labels.names]
        photos = [f"a photo of {clean(_last_part(path))}" for path in labels.names]
        texts = [text.replace("&", "and") for text in paths + photos]
        embeddings = embed_with_siglip(texts, reader.resources).reshape(PROMPTS, len(labels), -1)
        prompts[:, columns] = embeddings.transpose(0, 2, 1)
    return prompts


def _stem_shares(names: list[str], block: str, reader: FeatureReader) -> sparse.csr_matrix:
    """(TF-IDF columns, L): the share of each name that each stem of one block makes up."""
    shares = sparse.dok_matrix((reader.tfidf_width, len(names)), dtype=np.float32)
    for label, name in enumerate(names):
        columns = reader.tfidf_columns(block, split(name))
        shares[columns[columns != UNKNOWN_COLUMN], label] = 1 / max(1, len(columns))
    return shares.tocsr()


def _last_part(path: str) -> str:
    return path.rpartition(SEPARATOR)[2]
