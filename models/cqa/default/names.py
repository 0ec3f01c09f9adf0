"""Evidence that needs no examples: how well a question's words and picture match each category's own name."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy import sparse

from models.cqa.default.constants import PROMPTS
from models.cqa.default.features import FeatureReader, Features
from models.cqa.labels import CATEGORIES, SEPARATOR, Labels
from models.cqa.text import clean, split
from stores import hub, manifest

PROMPT_CHARACTERS = 48  # of a name, so that any fits into SigLIP's 64 tokens


class Names:
    """How well a question matches each category's own name. A user's name says nothing, so experts get zeros."""

    def __init__(self, labels: Labels, reader: FeatureReader, prompts: np.ndarray | None) -> None:
        self.prompts = prompts  # from `picture_prompts`; None in runs that are older than those
        named = labels.task == CATEGORIES
        names = [clean(name.rpartition(SEPARATOR)[2].replace("-", " ").replace("_", " ")) for name in labels.names]
        self.count = len(labels)
        self.constants = reader.constants
        self.meaning = reader.embed(names) if named else None
        width = sum(len(block.words) for block in reader.blocks.values())
        self.stems = []
        for block in ("stems", "title"):
            shares = sparse.dok_matrix((width, len(labels)), dtype=np.float32)
            for label, name in enumerate(names if named else []):
                columns = reader.columns(block, split(name))
                shares[columns[columns >= 0], label] = 1 / max(1, len(columns))
            self.stems.append(shares.tocsr())

    def matches(self, questions: Features) -> list[np.ndarray]:
        """The share of the name's stems in the question and in its title, and the cosine with each."""
        if self.meaning is None:
            return [np.zeros((len(questions.time), self.count))] * 4
        whole, title = np.hsplit(questions.meaning, 2)
        shares = [(questions.words.sign() @ stems).toarray() for stems in self.stems]
        with_whole = whole @ self.meaning.T / self.constants.whole_weight
        with_title = title @ self.meaning.T / self.constants.title_weight
        return [*shares, with_whole, with_title]

    def picture_matches(self, pictures: np.ndarray) -> list[np.ndarray]:
        return [] if self.prompts is None else [pictures @ prompts for prompts in self.prompts]


def picture_prompts(labels: Labels, reader: FeatureReader) -> np.ndarray:
    """(PROMPTS, the picture's features, labels): each name as SigLIP's text tower sees it, or zeros without SigLIP."""
    prompts = np.zeros((PROMPTS, sum(reader.picture_sets.values()), len(labels)), dtype=np.float32)
    resources, start = reader.resources, 0
    for name, channels in reader.picture_sets.items():
        is_siglip = name == manifest.EMBEDDING and resources.pictures.recipes[name]["weights"] == hub.SIGLIP
        if is_siglip and labels.task == CATEGORIES and reader.encoder:
            embedded = _embed(frozenset(labels.names), resources.weights)
            prompts[:, start : start + channels] = np.stack([embedded[path] for path in labels.names], axis=2)
        start += channels
    return prompts


def _plain(name: str) -> str:
    return clean(name).lower().replace("&", "and")[-PROMPT_CHARACTERS:]


@lru_cache(maxsize=1)  # folds and the refit mostly have the same categories
def _embed(categories: frozenset[str], weights: Path | None) -> dict[str, np.ndarray]:
    from pipeline.networks.siglip_text import TextTower  # slow to import, and not needed to predict

    paths = sorted(categories)
    texts = [_plain(path.replace(SEPARATOR, ", ")) for path in paths]
    texts += [f"a photo of {_plain(path.rpartition(SEPARATOR)[2])}" for path in paths]
    embeddings = TextTower(weights).embed(texts).reshape(PROMPTS, len(paths), -1)
    return {path: embeddings[:, number] for number, path in enumerate(paths)}
