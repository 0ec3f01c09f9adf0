"""Evidence that needs no examples: how well a question's text and picture match each category's own name.

Shapes: Q questions to score, L labels.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy import sparse

from models.cqa.default.constants import NAME_MATCHES, PROMPTS
from models.cqa.default.features import STEMS, TITLE_STEMS, UNKNOWN_COLUMN, FeatureReader, Features
from models.cqa.labels import CATEGORIES, SEPARATOR, Labels
from models.cqa.text import clean, split
from stores import hub, manifest

PROMPT_CHARACTERS = 48  # of a name, so that any name fits into SigLIP's 64 tokens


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
    """(PROMPTS, picture features, L): each category's name as SigLIP's text tower embeds it.

    The rows of other feature sets are zero, and so is everything for experts or in a run without an encoder.
    """
    prompts = np.zeros((PROMPTS, sum(reader.picture_sets.values()), len(labels)), dtype=np.float32)
    columns = reader.picture_columns.get(manifest.EMBEDDING)
    if columns is None or labels.task != CATEGORIES or not reader.encoder:
        return prompts
    if reader.resources.pictures.recipes[manifest.EMBEDDING]["weights"] == hub.SIGLIP:
        embeddings = _embed_prompts(frozenset(labels.names), reader.resources.weights)
        prompts[:, columns] = np.stack([embeddings[path] for path in labels.names], axis=2)
    return prompts


def _stem_shares(names: list[str], block: str, reader: FeatureReader) -> sparse.csr_matrix:
    """(TF-IDF columns, L): the share of each name that each stem of one block makes up."""
    shares = sparse.dok_matrix((reader.tfidf_width, len(names)), dtype=np.float32)
    for label, name in enumerate(names):
        columns = reader.tfidf_columns(block, split(name))
        shares[columns[columns != UNKNOWN_COLUMN], label] = 1 / max(1, len(columns))
    return shares.tocsr()


@lru_cache(maxsize=1)  # folds and the refit mostly have the same categories
def _embed_prompts(categories: frozenset[str], weights: Path | None) -> dict[str, np.ndarray]:
    """For each category, the embeddings of its whole path and of "a photo of" its last part."""
    from pipeline.networks.siglip_text import TextTower  # slow to import, and not needed to predict

    paths = sorted(categories)
    texts = [_prompt_text(path.replace(SEPARATOR, ", ")) for path in paths]
    texts += [f"a photo of {_prompt_text(_last_part(path))}" for path in paths]
    embeddings = TextTower(weights).embed(texts).reshape(PROMPTS, len(paths), -1)
    return {path: embeddings[:, number] for number, path in enumerate(paths)}


def _prompt_text(name: str) -> str:
    return clean(name).lower().replace("&", "and")[-PROMPT_CHARACTERS:]


def _last_part(path: str) -> str:
    return path.rpartition(SEPARATOR)[2]
